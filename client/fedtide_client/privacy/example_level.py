"""A site's side of example-level privacy: its checks before round 1, its accounts, and what its log says."""

import logging
from dataclasses import replace

from fedtide_client.model.task_state import Loading
from fedtide_client.privacy.account import Account, account_file, unusable_folder
from fedtide_client.privacy.dp_sgd import DpSgd
from fedtide_client.site.policy import SitePolicy
from fedtide_client.task import Task
from fedtide_client.training.trainer import Trainer
from fedtide_proto.messages.privacy import Terms, apart_from, check_delta
from fedtide_proto.messages.setup import Setup

log = logging.getLogger("fedtide")

RULE = (
    "The guarantee holds only if each example is made from one row alone. Fedtide cannot see inside "
    "client_data: it must not scale, encode, split or weigh by statistics of this site's own rows."
)


class ExampleLevel:
    def __init__(
        self, terms: Terms, policy: SitePolicy, task: Task, setup: Setup, *, simulated: bool
    ) -> None:
        self._terms, self._policy = terms, policy
        self._budgets = [policy.terms, terms] if policy.terms.unit else [terms]
        self._level = logging.DEBUG if simulated else logging.INFO
        self._accounts: dict[str, Account] = {}
        self._loading = Loading(task)
        self._loaded: set[str] = set()
        self._checked: set[str] = set()
        self._spent: set[str] = set()
        self._tenths: dict[str, int] = {}
        self.task = self._loading.task
        self.engine = DpSgd(
            replace(terms, run=terms.run or setup.run),
            self._budgets,
            self.account,
            may_stack=setup.engine == "auto",
        )

    def load(self, trainer: Trainer, client: str) -> int:
        """Load a client's data, and count its examples."""
        if client not in self._loaded:
            with self._loading.leaving_no_state():
                trainer.examples(client)
            self._loaded.add(client)
        return trainer.examples(client)

    def check(self, trainer: Trainer, client: str) -> None:
        """Refuse a client that DP-SGD cannot train, or cannot protect."""
        if client in self._checked:
            return
        sampler, run = trainer.sampler(client, 0), self._terms.run
        if not self.account(client).has_run(run) and run:
            check_delta(self._terms.delta, sampler.examples.count, f"examples of client {client}")
        self.engine.check(trainer.model, sampler)
        if not self._checked:
            log.info(RULE)
        self._checked.add(client)
        log.log(self._level, "%s Its account is %s.", self._spending(client), self.account(client).path)

    def epsilon(self, client: str) -> float:
        """What the server is told after a turn. The site's log gets each tenth of the budget."""
        budget, spent = self._nearest_budget(client)
        if (tenths := int(10 * spent / budget.epsilon + 0.1)) != self._tenths.get(client):
            self._tenths[client] = tenths
            log.log(self._level, "%s", self._spending(client))
        return self.account(client).epsilon(self._terms.delta, min(b.epsilon for b in self._budgets))

    def note_spent(self, client: str) -> None:
        """Tell the site's operator that a turn was refused, once."""
        if client in self._spent:
            return
        self._spent.add(client)
        account, option = self.account(client), "privacy.accounts" if self._policy.accounts else "--site"
        others = "".join(f" The account {path} counts too, while it is there." for path in account.others)
        log.warning(
            "%s That is too little for another turn, so its privacy budget is spent, and a new run does not "
            "renew it. Its account is %s. Other data takes another %s.%s",
            *(self._spending(client), account.path, option, others),
        )

    def account(self, client: str) -> Account:
        if client not in self._accounts:
            policy = self._policy
            try:
                folder = policy.accounts_folder()
            except OSError as error:
                raise unusable_folder(error) from None
            others = [account_file(other, client) for other in policy.other_accounts]
            self._accounts[client] = Account(folder, policy.account_name or client, others)
        return self._accounts[client]

    def _nearest_budget(self, client: str) -> tuple[Terms, float]:
        """The budget of which the largest share is spent, and how much that is."""
        spent = [
            (budget, self.account(client).epsilon(budget.delta, budget.epsilon)) for budget in self._budgets
        ]
        return max(spent, key=lambda pair: (pair[1] / pair[0].epsilon, -pair[0].epsilon))

    def _spending(self, client: str) -> str:
        budget, spent = self._nearest_budget(client)
        return (
            f"Client {client} has spent {spent:.3g} of {budget.guarantee}"
            f"{apart_from(self._terms.disclose)}, and {max(0.0, budget.epsilon - spent):.3g} is left."
        )
