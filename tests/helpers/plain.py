"""The cookbook's methods as plain PyTorch on the Hugging Face model: one row at a time, and nothing from onepan."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model

from helpers import tiny
from helpers.chats import messages

LR = 2e-3


def encoded(prompt, answer):
    """The ids up to the answer's end token, and where the answer starts."""
    tokenizer = tiny.tokenizer()
    asked = tokenizer.apply_chat_template(messages(prompt), add_generation_prompt=True)["input_ids"]
    whole = tokenizer.apply_chat_template(messages(prompt, answer))["input_ids"]
    return torch.tensor(whole[:-1]), len(asked)


def forward(lm, prompt, answer):
    """Logits and hidden states that predict the answer, its ids, and the state at its end."""
    ids, start = encoded(prompt, answer)
    output = lm(input_ids=ids[None], output_hidden_states=True)
    hidden = output.hidden_states[-1][0]
    return output.logits[0, start - 1 : -1], hidden[start - 1 : -1], ids[start:], hidden[-1]


class Sft:
    """Every update has all rows. Subclasses change one part."""

    def __init__(self, rows):
        self.rows, self.lm, self.extras = rows, tiny.model(), {}
        self.set_up()

    def set_up(self):
        pass

    def optimizers(self, parameters):
        return [torch.optim.AdamW(parameters.values(), LR, weight_decay=0)]

    def token_losses(self, row, logits, hidden, targets):
        return F.cross_entropy(logits, targets, reduction="none")

    def loss(self):
        outputs = [forward(self.lm, row["prompt"], row["completion"])[:3] for row in self.rows]
        return torch.cat([self.token_losses(row, *output) for row, output in zip(self.rows, outputs)]).mean()

    def after_step(self):
        pass

    def train(self, steps):
        parameters = {name: p for name, p in [*self.lm.named_parameters(), *self.extras.items()] if p.requires_grad}
        optimizers, self.losses, self.norms = self.optimizers(parameters), [], []
        for _ in range(steps):
            loss = self.loss()
            loss.backward()
            self.losses.append(loss.item())
            self.norms.append(torch.nn.utils.clip_grad_norm_(parameters.values(), 1.0).item())
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            self.after_step()
        return self


class Sgd(Sft):
    def optimizers(self, parameters):
        return [torch.optim.SGD(parameters.values(), LR, momentum=0.9)]


class Muon(Sft):
    def optimizers(self, parameters):
        matrices = [p for name, p in parameters.items() if "_proj" in name]
        others = [p for name, p in parameters.items() if "_proj" not in name]
        muon = torch.optim.Muon(matrices, LR, weight_decay=0, adjust_lr_fn="match_rms_adamw")
        return [muon, torch.optim.AdamW(others, LR, weight_decay=0)]


class HeadAlone(Sft):
    def optimizers(self, parameters):
        groups = [{"params": self.lm.model.parameters(), "lr": 0}, {"params": self.lm.lm_head.parameters()}]
        return [torch.optim.AdamW(groups, LR, weight_decay=0)]


class Weighted(Sft):
    def token_losses(self, row, logits, hidden, targets):
        return row["weight"] * super().token_losses(row, logits, hidden, targets)


class HiddenPenalty(Sft):
    def token_losses(self, row, logits, hidden, targets):
        return super().token_losses(row, logits, hidden, targets) + 0.5 * hidden.abs().mean(-1)


class ScalarHead(Sft):
    def set_up(self):
        torch.manual_seed(0)
        self.head = torch.nn.Linear(32, 1)
        self.extras = {f"head.{name}": p for name, p in self.head.named_parameters()}

    def loss(self):
        ends = torch.stack([forward(self.lm, row["prompt"], row["completion"])[3] for row in self.rows])
        return F.mse_loss(self.head(ends)[:, 0], torch.tensor([row["rating"] for row in self.rows]).float())


class Temperature(Sft):
    def set_up(self):
        self.extras = {"log_t.log_t": torch.nn.Parameter(torch.zeros(()))}

    def token_losses(self, row, logits, hidden, targets):
        return super().token_losses(row, logits / self.extras["log_t.log_t"].exp(), hidden, targets)


class Ema(Sft):
    def set_up(self):
        self.teacher = copy.deepcopy(self.lm).requires_grad_(False)
        self.extras = {f"ema.{name}": p for name, p in self.teacher.named_parameters()}

    def token_losses(self, row, logits, hidden, targets):
        teacher, student = forward(self.teacher, row["prompt"], row["completion"])[0], logits.log_softmax(-1)
        kl = (teacher.softmax(-1) * (teacher.log_softmax(-1) - student)).sum(-1)
        return super().token_losses(row, logits, hidden, targets) + kl

    @torch.no_grad()
    def after_step(self):
        for average, parameter in zip(self.teacher.parameters(), self.lm.parameters()):
            average.copy_(0.9 * average + 0.1 * parameter)


class LoraAndEmbeddings(Sft):
    def set_up(self):
        torch.manual_seed(0)
        self.lm = get_peft_model(self.lm, LoraConfig(r=4, lora_alpha=8, target_modules="all-linear"))
        self.lm.get_input_embeddings().requires_grad_(True)


class InRunOrder(Sft):
    """For methods whose random draws follow a row's place in its update, which `order` gives for each step."""

    def __init__(self, rows, order):
        super().__init__(rows)
        self.order = order

    def loss(self):
        step = len(self.losses) + 1
        rows = [encoded(self.rows[n]["prompt"], self.rows[n]["completion"]) for n in self.order(step)]
        return torch.cat(list(self.row_losses(rows, step))).mean()


class Neftune(InRunOrder):
    def row_losses(self, rows, step):
        for n, (ids, start) in enumerate(rows):
            embeddings = self.lm.get_input_embeddings()(ids)
            noise = torch.rand(len(ids), 32, generator=torch.Generator().manual_seed(1000003 * step + n)) * 2 - 1
            logits = self.lm(inputs_embeds=(embeddings + 5 * noise / (len(ids) * 32) ** 0.5)[None]).logits[0]
            yield F.cross_entropy(logits[start - 1 : -1], ids[start:], reduction="none")


class Diffusion(InRunOrder):
    def row_losses(self, rows, step):
        random = np.random.default_rng([0, step])
        for ids, start in rows:
            rate = random.uniform(0.1, 1)
            is_masked = torch.tensor(random.random(len(ids) - start) < rate)
            masked = torch.cat([ids[:start], torch.where(is_masked, 0, ids[start:])])
            logits = self.lm(input_ids=masked[None], attention_mask=torch.zeros(1, 1, len(ids), len(ids))).logits[0]
            yield F.cross_entropy(logits[start:], ids[start:], reduction="none") * is_masked / rate


class MiddleLayer(Sft):
    def token_losses(self, row, logits, hidden, targets):
        ids, start = encoded(row["prompt"], row["completion"])
        seen = []
        with self.lm.model.layers[len(self.lm.model.layers) // 2 - 1].register_forward_hook(
            lambda _, __, output: seen.append(output)
        ):
            self.lm(input_ids=ids[None])
        distance = 1 - F.cosine_similarity(seen[0][0, start - 1 : -1], hidden.detach())
        return super().token_losses(row, logits, hidden, targets) + 0.5 * distance


class MultiToken(Sft):
    def set_up(self):
        torch.manual_seed(0)
        self.projection = torch.nn.Linear(32, 32)
        self.extras = {f"projection.{name}": p for name, p in self.projection.named_parameters()}

    def token_losses(self, row, logits, hidden, targets):
        ahead = F.cross_entropy(self.lm.lm_head(self.projection(hidden[:-1])), targets[1:], reduction="none")
        return super().token_losses(row, logits, hidden, targets) + 0.3 * F.pad(ahead, (0, 1))


class OwnModel(Sft):
    def set_up(self):
        torch.manual_seed(0)
        size = len(tiny.tokenizer())
        self.lm = torch.nn.Module()
        self.lm.embedding = torch.nn.Embedding(size, 32)
        self.lm.layers = torch.nn.ModuleList(torch.nn.Linear(64, 32) for _ in range(2))
        self.lm.head = torch.nn.Linear(32, size)

    def loss(self):
        losses = []
        for row in self.rows:
            ids, start = encoded(row["prompt"], row["completion"])
            states = self.lm.embedding(ids)
            for layer in self.lm.layers:
                means = torch.stack([states[: n + 1].mean(0) for n in range(len(ids))])
                states = layer(torch.cat([states, means], dim=1)).tanh()
            losses.append(F.cross_entropy(self.lm.head(states[start - 1 : -1]), ids[start:], reduction="none"))
        return torch.cat(losses).mean()


class SimPo(Sft):
    def mean_logps(self, lm):
        sides = [forward(lm, row["prompt"], row[side]) for row in self.rows for side in ("chosen", "rejected")]
        return torch.stack([-F.cross_entropy(logits, targets) for logits, _, targets, _ in sides]).view(-1, 2)

    def loss(self):
        chosen, rejected = self.mean_logps(self.lm).T
        return -F.logsigmoid(0.1 * (chosen - rejected) - 0.5).mean()


class Ipo(SimPo):
    def set_up(self):
        self.reference = self.mean_logps(self.lm).detach()

    def loss(self):
        chosen, rejected = (self.mean_logps(self.lm) - self.reference).T
        return (chosen - rejected - 1 / (2 * 0.1)).square().mean()


METHODS = {
    "Another optimizer": Sgd,
    "Muon": Muon,
    "A learning rate for some weights": HeadAlone,
    "A weight per row": Weighted,
    "A loss on hidden states": HiddenPenalty,
    "A scalar head": ScalarHead,
    "A learned temperature": Temperature,
    "An EMA teacher": Ema,
    "LoRA plus trained embeddings": LoraAndEmbeddings,
    "Noise on the embeddings": Neftune,
    "A loss on a middle layer": MiddleLayer,
    "Multi-token prediction": MultiToken,
    "Masked diffusion": Diffusion,
    "A model of your own": OwnModel,
    "SimPO": SimPo,
    "IPO": Ipo,
}
