"""Generating, against onnxruntime given each whole sequence anew."""

import json

import decoders
import numpy as np
import onnx
import onnxruntime
import popsim
import pytest

PROMPTS = [[5, 9, 40, 33, 7, 8, 12, 20, 45, 60, 3], [17, 4, 58], [50, 20, 21, 22, 23, 24]]
NEW = 12


def continued(graph, prompt, **more):
    session, tokens = onnxruntime.InferenceSession(graph.model().SerializeToString()), list(prompt)
    for _ in range(NEW):
        ids = np.array([tokens])
        feed = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(ids.size)[None],
            **more,
        }
        for given in session.get_inputs():
            if given.name.startswith("past"):
                feed[given.name] = np.zeros((1, given.shape[1], 0, given.shape[3]), np.float32)
        (logits,) = session.run(["logits"], {given.name: feed[given.name] for given in session.get_inputs()})
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize("is_merged", [False, True])
@pytest.mark.parametrize("positions", ["input", "range", "slice", "distances"])
def test_unequal_prompts_go_on_as_each_would_alone(positions, is_merged):
    expected = [continued(decoders.decoder(positions), prompt) for prompt in PROMPTS]
    assert len({*expected[0]}) > 3
    graph = decoders.merged(positions=positions) if is_merged else decoders.decoder(positions)
    generator = popsim.Generator(graph.model(), tiles=16)
    assert generator.generate(PROMPTS, max_new_tokens=NEW, prefill_chunk=4).tokens == expected
    assert generator.generate(PROMPTS[1], max_new_tokens=NEW, context=40).tokens == expected[1:2]


def test_group_query_attention_keeps_its_cache_on_the_device():
    result = popsim.Generator(decoders.grouped().model(), tiles=16).generate(
        PROMPTS, max_new_tokens=NEW, prefill_chunk=4
    )
    assert result.tokens == [continued(decoders.grouped(), prompt) for prompt in PROMPTS]
    assert result.cache_bytes == 2 * decoders.LAYERS * len(PROMPTS) * 32 * (11 + NEW) * 4


def test_a_decoder_without_a_mask_takes_only_equal_prompts():
    graph = decoders.decoder("slice", has_mask=False)
    generator = popsim.Generator(graph.model(), tiles=16)
    assert generator.generate(PROMPTS[0], max_new_tokens=NEW, prefill_chunk=4).tokens == [continued(graph, PROMPTS[0])]
    with pytest.raises(popsim.InvalidError, match="no `attention_mask`"):
        generator.generate(PROMPTS)


@pytest.mark.parametrize("is_merged", [False, True])
@pytest.mark.parametrize("options", [{}, {"ipus": 4, "tensor_parallel": 2}])
def test_an_encoder_is_found_beside_its_decoder(tmp_path, is_merged, options):
    style = {"positions": "distances", "has_mask": False, "has_encoder": True}
    first_step, encoder = decoders.decoder(**style, has_past=False), decoders.encoder().model()
    apart = {"decoder_model": first_step, "decoder_with_past_model": decoders.decoder(**style)}
    for name, graph in ({"decoder_model_merged": decoders.merged(**style)} if is_merged else apart).items():
        onnx.save(graph.model(), tmp_path / f"{name}.onnx")
    onnx.save(encoder, tmp_path / "encoder_model.onnx")
    (tmp_path / "config.json").write_text(json.dumps({"decoder_start_token_id": 2}))

    def alone(prompt):
        mask, session = np.ones((1, len(prompt)), np.int64), onnxruntime.InferenceSession(encoder.SerializeToString())
        (encoded,) = session.run(None, {"input_ids": np.array([prompt]), "attention_mask": mask})
        return continued(first_step, [2], encoder_hidden_states=encoded, encoder_attention_mask=mask)

    result = popsim.Generator(tmp_path, tiles=16, **options).generate(PROMPTS, max_new_tokens=NEW)
    assert result.tokens == [alone(prompt) for prompt in PROMPTS]


def test_text_goes_through_the_tokenizer_and_stops_at_the_end_token(tmp_path):
    graph, words = decoders.decoder(), {f"w{number}": number for number in range(decoders.WORDS)}
    expected = continued(graph, PROMPTS[1])
    expected = expected[: expected.index(expected[4]) + 1]
    (tmp_path / "onnx").mkdir()
    onnx.save(graph.model(), tmp_path / "onnx/model.onnx")
    tokenizer = {
        "version": "1.0",
        "truncation": {"max_length": 2, "direction": "Right", "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "w0"},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": expected[-1:]}), "utf-8-sig")
    result = popsim.Generator(tmp_path / "onnx/model.onnx", tiles=16).generate("w17 w4 w58", max_new_tokens=NEW)
    assert (result.tokens, result.text) == ([expected], [" ".join(f"w{token}" for token in expected)])


def test_a_sweep_varies_batch_and_context():
    model = decoders.decoder().model()
    records = popsim.sweep(model, {"batch_size": [1, 3], "context": [4, 16, 32]}, prompt_length=8, tiles=16)
    assert ["has 8 tokens" in (record["error"] or "") for record in records] == [True, False, False] * 2
    for record in (record for record in records if not record["error"]):
        assert (
            record["cache_bytes"] == record["batch_size"] * record["context"] * 2 * decoders.LAYERS * decoders.WIDTH * 4
        )
        sizes = {key: record[key] for key in ("batch_size", "context")}
        alone = popsim.Generator(model, tiles=16).profile(prompt_length=8, **sizes)
        assert record["tokens_per_second"] == alone.tokens_per_second == alone.batch_size / alone.time_per_token


def test_what_does_not_fit_is_profiled_but_not_run():
    generator = popsim.Generator(decoders.decoder().model(), tiles=1)
    sizes = {"prompt_length": 8, "batch_size": 64, "max_new_tokens": 40}
    assert not generator.profile(**sizes).fits
    with pytest.raises(popsim.DoesNotFitError):
        generator.generate(**sizes)
    fitted = generator.generate(**sizes, fit=True)
    assert fitted.fits and fitted.changes["ipus"] > 1 and len(fitted.tokens) == 64
