"""Real checkpoints, loaded as users load them, run wholly on XLA and match eager."""

import pytest
import timm
import torch
import transformers
import xla_backend
from helpers import strictly, without_copies

from benchmarks.measure import relative_error

pytestmark = pytest.mark.pretrained


def tokens(length=12):
    return torch.randint(100, 20_000, (2, length))


def text():
    padding = torch.arange(12) < torch.tensor([[12], [int(torch.randint(3, 11, ()))]])
    return {"input_ids": tokens(), "attention_mask": padding.long()}


def hugging_face(auto_class, name, **options):
    return lambda: getattr(transformers, auto_class).from_pretrained(name, **options)


SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGE = (
    "The river rose overnight, and by morning the low road into town was under water. Farmers moved their sheep to the "
    "upper fields, while the school stayed closed and the bakery sold out of bread before nine."
)


def prose():
    """On random tokens SmolLM2 is chaotic: one rounding step in each layer moves eager's own logits past the limit."""
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(SMOL)(PASSAGE)["input_ids"])
    return {**text(), "input_ids": ids[torch.randint(len(ids) - 12, (2, 1)) + torch.arange(12)]}


MODELS = {
    "minilm": (hugging_face("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"), text),
    "distilgpt2": (hugging_face("AutoModelForCausalLM", "distilbert/distilgpt2"), text),
    "smollm2": (hugging_face("AutoModelForCausalLM", SMOL, dtype=torch.float32), prose),
    "t5": (
        hugging_face("AutoModelForSeq2SeqLM", "google-t5/t5-small"),
        lambda: {**text(), "decoder_input_ids": tokens(5)},
    ),
    "whisper": (
        hugging_face("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny"),
        lambda: {"input_features": torch.randn(2, 80, 3000), "decoder_input_ids": tokens(5)},
    ),
    "vit": (
        hugging_face("AutoModelForImageClassification", "google/vit-base-patch16-224"),
        lambda: {"pixel_values": torch.randn(1, 3, 224, 224)},
    ),
    "resnet18": (
        lambda: timm.create_model("resnet18.a1_in1k", pretrained=True),
        lambda: {"x": torch.randn(2, 3, 224, 224)},
    ),
}


def main_output(model, inputs):
    with torch.no_grad():
        result = model(**inputs)
    return result if isinstance(result, torch.Tensor) else result[0]


def warm_results(model, sample):
    """Inputs that the model was not compiled with, and its answers, from calls that copied nothing."""
    torch.compiler.reset()
    torch.manual_seed(0)
    compiled = without_copies(model.eval())
    main_output(compiled, sample())
    xla_backend.reset_stats()
    results = [(inputs, main_output(compiled, inputs)) for inputs in (sample(), sample())]
    stats = xla_backend.stats()
    assert (stats.compiles, stats.bytes_copied, stats.eager_runs, stats.fallback_ops) == (0, 0, 0, {})
    assert stats.executions >= 2
    return results


@pytest.mark.parametrize("name", MODELS)
def test_matches_eager_and_copies_no_weights(name):
    load, sample = MODELS[name]
    model = load()
    for inputs, actual in warm_results(model, sample):
        expected = main_output(model, inputs)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4 * float(expected.abs().max()))


def test_bfloat16_is_as_close_to_float32_as_eager_is():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL)
    assert model.dtype == torch.bfloat16
    exact = MODELS["smollm2"][0]()
    for inputs, actual in warm_results(model, text):
        assert actual.dtype == torch.bfloat16
        truth = main_output(exact, inputs)
        eagers_error = relative_error(main_output(model, inputs).float(), truth)
        assert relative_error(actual.float(), truth) < 1.5 * eagers_error


def test_generate_with_a_static_cache_gives_eagers_tokens_from_one_decode_executable():
    model = MODELS["smollm2"][0]()
    prompt = transformers.AutoTokenizer.from_pretrained(SMOL)("The three laws of robotics are", return_tensors="pt")

    def generate(**options):
        torch.manual_seed(0)
        return model.generate(**prompt, max_new_tokens=24, min_new_tokens=24, cache_implementation="static", **options)

    expected = generate(do_sample=False), generate(do_sample=True)
    torch.compiler.reset()
    xla_backend.reset_stats()
    model.forward = strictly(model.forward)
    torch.testing.assert_close((generate(do_sample=False), generate(do_sample=True)), expected)
    assert (xla_backend.stats().compiles, xla_backend.stats().executions) == (2, 48)


def test_the_trainer_fine_tunes_as_it_does_in_eager(tmp_path):
    def losses(backend=None):
        torch.manual_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            "distilbert/distilbert-base-uncased", dropout=0.0, attention_dropout=0.0, seq_classif_dropout=0.0
        )
        rows = [{"input_ids": tokens()[0], "labels": index % 2} for index in range(8)]
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=5, logging_steps=1, use_cpu=True, report_to=[], torch_compile_backend=backend
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history[:-1]]

    torch.compiler.reset()
    xla_backend.reset_stats()
    xla_backend.register_with_accelerate()
    expected = losses()
    torch.testing.assert_close(losses("xla"), expected, rtol=1e-3, atol=1e-3)
    assert (xla_backend.stats().executions, xla_backend.stats().fallback_ops) == (10, {})
