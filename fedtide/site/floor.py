"""The [privacy] table of site.toml, which is the least that a site accepts from any experiment."""

import os
from dataclasses import replace
from pathlib import Path

from fedtide.experiment.privacy import own_site_policy, terms_of
from fedtide.experiment.schema import Experiment, Privacy
from fedtide.site.settings import SITE_FILE, SiteSettings
from fedtide_client.site.folder import SiteFolder
from fedtide_client.site.policy import SitePolicy
from fedtide_client.transport.options import ClientOptions
from fedtide_proto.wire.tls import Identity


def policy_for(
    experiment: Experiment, floor: Privacy | None, folder: Path, identity: Identity | None
) -> SitePolicy:
    """An experiment that promises less than the `floor` is refused before any data is read."""
    own = experiment.model_copy(update={"privacy": floor}) if floor else experiment
    policy = own_site_policy(own, folder, identity)
    if experiment.rounds or experiment.start_from:
        policy.terms.check_offer(replace(terms_of(experiment), turns=1))
    earlier = [folder / Path(floor.accounts).expanduser()] if floor and floor.accounts else []
    return replace(policy, other_accounts=earlier)


def client_policy(experiment: Experiment, options: ClientOptions) -> SitePolicy:
    """An ordinary client in a site's folder keeps to the stricter of its own file and the site's."""
    own, folder = (
        own_site_policy(experiment, options.site, options.identity),
        SiteFolder.at(options.site).path,
    )
    # Unlike Path.exists, this is false for a folder that cannot be read, which the record then reports.
    if not (os.path.exists(folder / SITE_FILE) and (floor := SiteSettings.read(folder).privacy)):  # noqa: PTH110
        return own
    sites = policy_for(experiment, floor, folder, options.identity)
    terms = own.terms if experiment.rounds or experiment.start_from else sites.terms
    if sites.terms.unit:
        terms = replace(
            terms, epsilon=min(terms.epsilon, sites.terms.epsilon), delta=min(terms.delta, sites.terms.delta)
        )
    terms = replace(terms, min_cohort=max(terms.min_cohort, sites.terms.min_cohort))
    return replace(own, terms=terms, other_accounts=[*own.other_accounts, *sites.other_accounts])
