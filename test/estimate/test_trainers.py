"""Stock trainers, estimated in the folder that holds the checkpoints of their real run."""

import subprocess
import sys

import pytest
from estimate.folders import everything

import torch_ext

LIGHTNING = """
import os, lightning, torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 26 * 26, 10))
    def training_step(self, batch, _):
        self.log("loss", loss := nn.functional.cross_entropy(self.net(batch[0]), batch[1]), prog_bar=True)
        return loss
    validation_step = test_step = training_step
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "loss"}}

data = torch.utils.data.TensorDataset(torch.randn(128, 1, 28, 28), torch.randint(0, 10, (128,)))
data = torch.utils.data.DataLoader(data, 64, shuffle=True)
callbacks = [ModelCheckpoint("out", monitor="loss", save_last=True), EarlyStopping("loss")]
last = "out/last.ckpt" if os.path.exists("out") else None
trainer = lightning.Trainer(
    accelerator="cpu", max_epochs=4 if last else 2, callbacks=callbacks, log_every_n_steps=1
)
trainer.fit(Model(), data, data, ckpt_path=last)
trainer.test(dataloaders=data, ckpt_path="best")
print("steps", trainer.global_step)
"""
TRANSFORMERS = """
import os, torch, transformers as hf

is_resumed = os.path.exists("out")
if not is_resumed:
    config = hf.GPT2Config(n_layer=2, n_embd=128, n_head=4, vocab_size=8000)
    hf.GPT2LMHeadModel(config).save_pretrained("base")
data = [{"input_ids": torch.arange(16), "labels": torch.arange(16)}] * 16
arguments = hf.TrainingArguments(
    "out", max_steps=8 if is_resumed else 4, per_device_train_batch_size=2, use_cpu=True, logging_steps=1,
    save_steps=2, save_total_limit=1, eval_strategy="steps", eval_steps=2, load_best_model_at_end=True,
)
trainer = hf.Trainer(
    hf.AutoModelForCausalLM.from_pretrained("base"), arguments, train_dataset=data, eval_dataset=data[:2],
    compute_metrics=lambda found: {"right": (found.predictions.argmax(-1) == found.label_ids).mean()},
)
trainer.train(resume_from_checkpoint=is_resumed)
trainer.save_model("out/final")
print("steps", trainer.state.global_step)
"""


@pytest.mark.parametrize("script", [LIGHTNING, TRANSFORMERS], ids=["Lightning", "transformers"])
def test_a_trainer_resumes_saves_and_rotates_checkpoints_and_no_byte_changes(script, tmp_path):
    def run(*words):
        result = subprocess.run(
            [sys.executable, *words], cwd=work, capture_output=True, text=True, timeout=300
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.splitlines()[-1]

    (work := tmp_path / "work").mkdir()
    (work / "train.py").write_text(script)
    run("train.py")
    before = everything(work)
    estimated = run("-m", "torch_ext", "run", "--estimate", "-o", "../estimate.parquet", "train.py")
    assert everything(work) == before
    assert estimated == run("-m", "torch_ext", "run", "--profile-memory", "-o", "../real.parquet", "train.py")
    assert everything(work) != before and estimated.endswith("steps 8")
    estimate, real = (torch_ext.load(tmp_path / f"{name}.parquet") for name in ("estimate", "real"))
    assert estimate.peak_memory()["cpu"] == pytest.approx(real.peak_memory()["cpu"], rel=0.05)
    assert "made-up value" in estimate.table()
