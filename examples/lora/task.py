"""Fine-tunes a pretrained text encoder with LoRA to route support messages, across offices on shifts.

Only the adapter and the classifier travel in each round. See docs/tutorials/fine-tuning.md.
"""

import random
import tempfile
from dataclasses import replace

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    PrinterCallback,
    Trainer,
    TrainingArguments,
    logging,
)

from fedtide import Task

BASE = "sentence-transformers/all-MiniLM-L6-v2"

# Fedtide builds the model several times, and each would report that the classifier is new.
logging.set_verbosity_error()
logging.disable_progress_bar()

# The last three problems of each team occur only in the test data.
PROBLEMS = {
    "billing": [
        "I was charged twice this month",
        "the invoice shows the wrong amount",
        "my card payment was declined",
        "I am still waiting for my refund",
        "the subscription price went up without notice",
        "the discount code was not applied",
        "there is an unknown fee on my bill",
        "you took too much money from my bank",
        "the tax on the receipt looks too high",
        "I paid and it still says that I owe you",
    ],
    "delivery": [
        "my parcel has not arrived",
        "the courier left the box at another house",
        "the tracking page has not changed for days",
        "the order was shipped to my old address",
        "the driver never rang the bell",
        "the package is stuck in customs",
        "the shipment is a week late",
        "the postman says that it was lost on the way",
        "it was sent back to the warehouse",
        "nothing came in the mail",
    ],
    "account": [
        "I forgot my password",
        "I cannot log in any more",
        "the verification code does not work",
        "somebody else has used my profile",
        "I want to change my user name",
        "my account has been locked",
        "two-factor authentication rejects my phone",
        "the site does not recognise my credentials",
        "I keep being signed out",
        "I think that I have been hacked",
    ],
    "repair": [
        "the screen is cracked",
        "the battery drains within an hour",
        "the device will not turn on",
        "the speaker makes a buzzing noise",
        "the motor overheats and stops",
        "a button has come off",
        "the charger gives off sparks",
        "the display flickers all the time",
        "the fan rattles loudly",
        "water got in and the keyboard is dead",
    ],
}
TEAMS = list(PROBLEMS)
GREETINGS = ["", "Hello,", "Good morning,", "Dear support team,", "Sorry to write again, but"]
CLOSINGS = [
    "",
    "Please help.",
    "What can I do?",
    "This is urgent.",
    "Thank you, and I hope to hear from you soon.",
]


def messages(office: str | None, count: int) -> list[tuple[str, int]]:
    """Made-up (text, team) pairs: an office's, mostly for one team, or the test set. Read your own here."""
    draw, pairs = random.Random(str(office)), []
    for _ in range(count):
        team = draw.randrange(len(TEAMS))
        if office and draw.random() < 0.7:
            team = sum(office.encode()) % len(TEAMS)
        problems = PROBLEMS[TEAMS[team]]
        problem = draw.choice(problems[:-3] if office else problems[-3:])
        pairs.append((f"{draw.choice(GREETINGS)} {problem}. {draw.choice(CLOSINGS)}".strip(), team))
    return pairs


def build_model(base: str, rank: int) -> PeftModel:
    model = AutoModelForSequenceClassification.from_pretrained(base, id2label=dict(enumerate(TEAMS)))
    adapter = LoraConfig(
        task_type="SEQ_CLS", r=rank, lora_alpha=2 * rank, lora_dropout=0.05, target_modules=["query", "value"]
    )
    return get_peft_model(model, adapter)


def make_task(base: str = BASE, rank: int = 8) -> Task:
    """There is no `loss`, because the model returns its own."""
    tokenizer = AutoTokenizer.from_pretrained(base)

    def rows(office: str | None, count: int) -> list[dict]:
        return [{**tokenizer(text, truncation=True), "label": team} for text, team in messages(office, count)]

    return Task(
        model=lambda: build_model(base, rank),
        client_data=lambda office: rows(office, 96),
        test_data=lambda: rows(None, 200),
        collate=DataCollatorWithPadding(tokenizer),
    )


def arguments_on(chosen: torch.device) -> type[TrainingArguments]:
    """Trainer would otherwise move to cuda:0, and multiply its batch by the number of GPUs."""

    class OneDevice(TrainingArguments):
        n_gpu = 1

        @property
        def device(self):
            if super().device.type == "cuda":  # That has made cuda:0 current.
                torch.cuda.set_device(chosen)
            return chosen

    return OneDevice


def make_trainer_task(base: str = BASE, rank: int = 8) -> Task:
    """The same task, with Hugging Face's Trainer in place of Fedtide's loop."""
    task = make_task(base, rank)

    def train(model, data, context):
        with tempfile.TemporaryDirectory() as folder:
            arguments = arguments_on(context.device)(
                folder,
                learning_rate=context.lr,
                lr_scheduler_type="constant",  # The experiment's schedule is already in context.lr.
                max_steps=context.steps or -1,
                num_train_epochs=context.epochs or 1,
                per_device_train_batch_size=context.batch_size,
                # Trainer's own default would give every round the same order and the same dropout.
                seed=int(torch.randint(2**31, (), generator=context.generator)),
                use_cpu=context.device.type == "cpu",
                save_strategy="no",
                report_to="none",
                disable_tqdm=True,
            )
            trainer = Trainer(model, arguments, task.collate, train_dataset=data)
            trainer.remove_callback(PrinterCallback)
            return {"loss": trainer.train().training_loss}

    return replace(task, train=train)
