"""Profiles a small transformer training on mps: Metal on a Mac, the emulated device elsewhere."""

import torch
from torch import nn

import torch_ext

VOCABULARY, WIDTH = 256, 128


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 512, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


torch_ext.mps.emulate()
model = Transformer().to("mps")
optimizer = torch.optim.AdamW(model.parameters())
batches = torch.utils.data.DataLoader(torch.randint(VOCABULARY, (80, 64)), batch_size=8)

with torch_ext.mps.profiler.profile(wait_until_completed=True, with_flops=True, with_stack=True) as prof:
    for batch in batches:
        tokens = batch.to("mps")
        loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch_ext.mps.synchronize()

print(prof.table(row_limit=12), prof.table(by="module", row_limit=12), sep="\n\n")
prof.export_chrome_trace("trace.json")
print("\nWrote trace.json, which https://ui.perfetto.dev opens.")
