"""Ranks sentences by how much training on each would change a pretrained DistilBERT.

The loss takes the model's own verdict as the label, so a large gradient marks a sentence that the
model is unsure of, and that is worth labelling first. The model is used unmodified.
"""

import argparse

import torch
import torch.nn.functional as F
from torch.func import functional_call
from tqdm import tqdm
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import lanewise as lw

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

# From novels in the public domain, by Austen, Dickens, Melville, Tolstoy, Alcott and others.
SENTENCES = [
    "It was the best of times, it was the worst of times.",
    "Call me Ishmael.",
    "Happy families are all alike; every unhappy family is unhappy in its own way.",
    "There was no possibility of taking a walk that day.",
    "Marley was dead: to begin with.",
    "All children, except one, grow up.",
    "Christmas won't be Christmas without any presents.",
    "It was a dark and stormy night.",
    "She is tolerable, but not handsome enough to tempt me.",
    "This is the saddest story I have ever heard.",
    "Reader, I married him.",
    "It is a far, far better thing that I do, than I have ever done.",
    "Curiouser and curiouser!",
    "God bless us, every one!",
    "The horror! The horror!",
    "There is no place like home.",
]


def gradient_norms(model, tokens, masks, chunk_size):
    """The norm of each sentence's gradient, and the model's verdict on it."""
    params = {name: param.detach() for name, param in model.named_parameters()}

    def loss(params, tokens, mask):
        logits = functional_call(model, params, (tokens[None], mask[None])).logits[0]
        verdict = logits.argmax()
        return F.cross_entropy(logits, verdict), verdict

    def norm(tokens, mask):
        gradients, verdict = lw.grad(loss, has_aux=True)(params, tokens, mask)
        return torch.stack([part.norm() for part in gradients.values()]).norm(), verdict

    # A gradient is as large as the model. Only chunk_size of them exist at a time.
    norms = lw.vmap(norm, chunk_size=chunk_size)
    batches = list(zip(tokens.split(8), masks.split(8), strict=True))
    results = [norms(*batch) for batch in tqdm(batches, unit="batch")]
    return [torch.cat(parts) for parts in zip(*results, strict=True)]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument(
        "--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder"
    )
    parser.add_argument("--chunk-size", type=int, default=4)
    options = parser.parse_args(argv)
    model = AutoModelForSequenceClassification.from_pretrained(options.model).eval()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    batch = tokenizer(options.sentences, padding=True, truncation=True, return_tensors="pt")
    norms, verdicts = gradient_norms(
        model, batch.input_ids, batch.attention_mask, options.chunk_size
    )
    for n in norms.argsort(descending=True).tolist():
        print(f"{norms[n]:9.3f}  {model.config.id2label[int(verdicts[n])]}  {options.sentences[n]}")


if __name__ == "__main__":
    main()
