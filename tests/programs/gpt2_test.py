"""gradwire-lm and Hugging Face's transformers read each other's distilgpt2. It needs a Python with torch, and the hub."""

import unittest
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from support import EXAMPLES
from training import FilesCase
from transformers import AutoModelForCausalLM, AutoTokenizer

CONTEXT, BLOCK = 32, 129


class DistilGpt2(FilesCase):
    program = EXAMPLES / "gradwire-lm"

    def command(self, *flags):
        return [self.program, "--out", self.out, "--data", Path(self.data, "ids.bin"), "--layout", "gpt2", "--layers", 6, "--context", CONTEXT, *flags]

    def test_it_has_the_loss_of_transformers_before_and_after_fine_tuning(self):
        published = snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "merges.txt", "model.safetensors"])
        text = (Path(__file__).resolve().parents[2] / "docs/guide.md").read_text(encoding="utf-8")
        ids = torch.tensor(AutoTokenizer.from_pretrained(published)(2 * text).input_ids[:20 * BLOCK])
        Path(self.data, "ids.bin").write_bytes(ids.numpy().astype("<u2").tobytes())
        held_out = ids[:BLOCK].unfold(0, CONTEXT + 1, CONTEXT)

        def loss_of(model):
            with torch.no_grad():
                return torch.nn.functional.cross_entropy(model(held_out[:, :-1]).logits.flatten(0, 1), held_out[:, 1:].flatten()).item()

        model = AutoModelForCausalLM.from_pretrained(published)
        before = loss_of(model)
        shards, headless = Path(self.data, "shards"), Path(self.data, "headless")
        model.save_pretrained(shards, max_shard_size="100MB")
        model.transformer.save_pretrained(headless)
        for weights in published, shards, shards / "model.safetensors.index.json", headless:
            self.call("--mode", "validate", "--ranks", 1, "--weights", weights)
            print(f"{Path(weights).name}: {self.read('validate.json')['loss']:.6f}, and transformers {before:.6f}")
            self.assertAlmostEqual(self.read("validate.json")["loss"], before, places=4)

        self.call("--weights", shards, "--ranks", 2, "--batch-size", 2, "--steps", 6, "--lr", 1e-4, "--schedule", "constant")
        tuned, report = AutoModelForCausalLM.from_pretrained(self.out / "model", output_loading_info=True)
        self.assertFalse(any(report.values()), report)
        after = self.read("summary.json")["loss"]
        print(f"fine-tuned: {after:.6f}, and transformers {loss_of(tuned):.6f}")
        self.assertAlmostEqual(loss_of(tuned), after, places=4)
        self.assertLess(after, before)

        from safetensors.torch import load_file
        model.load_state_dict(load_file(self.out / "checkpoints/best/model.safetensors"))
        self.assertAlmostEqual(loss_of(model), after, places=4)


if __name__ == "__main__":
    unittest.main()
