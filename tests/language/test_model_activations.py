import copy
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import deltaprop as dp
from deltaprop.language.cache import ShardCache
from deltaprop.language.documents import iter_documents
from deltaprop.language.sequences import pack_sequences
from tests.language_models import (
    BOS,
    CONTEXT_SIZE,
    HOOKS,
    compute_mask,
    compute_rows,
    create_model,
    create_texts,
    create_tokenizer,
    record_calls,
)

BLOCK, NORM, MLP = HOOKS["gpt2"]
SMALL_BUFFER = {"buffer_bytes": 8000, "batch_size": 4}


def collect(model=None, texts=None, hook=BLOCK, target_hook=None, **options):
    options = {"context_size": CONTEXT_SIZE, "tokenizer": create_tokenizer()} | options
    texts = create_texts() if texts is None else texts
    return dp.ModelActivations(model or create_model(), texts, hook, target_hook, **options)


def read_rows(data):
    return np.concatenate(list(data.blocks()))


def create_autoencoder(**options):
    return dp.SparseAutoencoder(32, dp.TopK(3), batch_size=32, random_state=0, **options)


@pytest.mark.parametrize("storage", ["memory", "cache", "stream"])
@pytest.mark.parametrize("architecture", HOOKS)
def test_rows_are_the_modules_outputs_without_padding_and_special_tokens(architecture, storage, tmp_path):
    model, hook = create_model(architecture), HOOKS[architecture][0]
    options = {"memory": {}, "cache": {"cache_directory": tmp_path}, "stream": SMALL_BUFFER}[storage]
    data = collect(model, hook=hook, **options)
    rows, origins = read_rows(data), data.origin(np.arange(data.n_rows))
    shuffled = np.concatenate([chunk[order] for chunk, order in data.shuffled(0, 0, 16)])

    assert model.training
    assert data.is_stored == (storage != "stream")
    assert bytes(data.tokens[origins.sequence, origins.position].tolist()).decode() == "".join(create_texts())
    np.testing.assert_allclose(rows, compute_rows(model, data.tokens, hook), atol=1e-4)
    nearest = np.linalg.norm(shuffled[:, None] - rows, axis=2).argmin(axis=1)
    np.testing.assert_allclose(shuffled, rows[nearest], atol=1e-4)
    np.testing.assert_allclose(np.sort(shuffled, axis=0), np.sort(rows, axis=0), atol=1e-4)
    assert abs(np.corrcoef(nearest, np.arange(len(rows)))[0, 1]) < 0.4  # The buffer holds a fifth of the rows.


@given(st.lists(st.text(max_size=12), max_size=20), st.integers(2, 9))
def test_packing_keeps_every_byte_and_separates_documents(texts, context_size):
    sequences = np.reshape(list(pack_sequences(texts, create_tokenizer(), context_size)), (-1, context_size))
    assert (sequences[:, 0] == BOS).all()
    assert (sequences[:-1] >= 0).all()
    assert sequences[compute_mask(sequences)].tolist() == list("".join(texts).encode())
    remaining = [token for token in sequences.ravel() if token >= 0]
    boundaries = {int(np.not_equal(remaining[:i], BOS).sum()) for i, token in enumerate(remaining) if token == BOS}
    assert {len("".join(texts[:i]).encode()) for i, text in enumerate(texts) if text} <= boundaries


def test_files_data_sets_and_token_ids_give_the_same_sequences(tmp_path):
    texts, path = create_texts(), tmp_path / "corpus.jsonl"
    path.write_text("".join(json.dumps({"body": text}) + "\n\n" for text in texts))
    expected = collect().tokens
    padded = [{"input_ids": row.clip(0), "attention_mask": row >= 0} for row in expected]
    for data in (
        collect(texts=path, text_column="body"),
        collect(texts=({"text": text} for text in texts)),
        collect(texts=expected),
        collect(texts=padded),
    ):
        np.testing.assert_array_equal(data.tokens, expected)
        assert data.n_rows == sum(map(len, texts))


def test_hugging_face_data_sets_are_read():
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_dict({"text": create_texts()})
    for texts in dataset, dataset["text"], dataset.to_iterable_dataset():
        np.testing.assert_array_equal(collect(texts=texts).tokens, collect().tokens)
    with pytest.raises(ValueError, match=r"\['train'\]. Pass one split"):
        collect(texts=datasets.DatasetDict(train=dataset))


def test_long_text_file_is_split_at_line_ends(tmp_path):
    (tmp_path / "corpus.txt").write_text(text := "猫 and dog\n" * 20_000, "utf-8")
    documents = list(iter_documents([tmp_path / "corpus.txt"], None))
    assert ("".join(documents), {document[-1] for document in documents}, len(documents)) == (text, {"\n"}, 4)


@given(st.one_of(st.binary(max_size=30), st.from_type(dict[str, list[float] | str | None]).map(json.dumps)))
def test_any_json_lines_file_gives_documents_or_a_value_error_that_names_it(tmp_path, content):
    path = tmp_path / "corpus.jsonl"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    try:
        documents = list(iter_documents([path], None))
    except ValueError as error:
        assert path.name in str(error)  # noqa: PT017
    else:
        assert all(isinstance(document, str) or document.dtype == np.int64 for document in documents)


def test_endless_corpus_is_streamed(monkeypatch):
    monkeypatch.setattr("deltaprop.language.activations._LOOKAHEAD_TOKENS", 100)
    data = collect(texts=itertools.cycle(create_texts()), **SMALL_BUFFER)
    assert data.n_rows is None
    assert create_autoencoder(max_rows=320).fit(data).history_.rows[-1] == 320
    assert collect(texts=itertools.cycle(create_texts()), max_tokens=100).tokens.shape == (12, CONTEXT_SIZE)


def test_error_in_a_stream_is_not_taken_for_its_end(monkeypatch):
    monkeypatch.setattr("deltaprop.language.activations._LOOKAHEAD_TOKENS", 100)
    data = collect(texts=iter([*create_texts(), None, "more"]), **SMALL_BUFFER)
    for message in "Item 40 of texts must be a string", "An earlier error":
        with pytest.raises(ValueError, match=message):
            read_rows(data)


def test_one_partial_forward_pass_feeds_every_hook_and_fit():
    model = create_model()
    calls, later_calls = record_calls(model, "transformer.wte"), record_calls(model, "transformer.h.1.ln_1")
    data = collect(model, hook=[BLOCK, NORM, MLP])
    create_autoencoder(max_iter=2).fit(data.select(NORM))
    paired = read_rows(data.select(NORM, MLP))

    assert (calls[1:], later_calls) == ([len(data.tokens)], [])  # The first call is a probe of the shapes.
    np.testing.assert_allclose(paired, np.hstack([compute_rows(model, data.tokens, h) for h in (NORM, MLP)]), atol=1e-4)
    with pytest.raises(ValueError, match="transformer.h.1 is not among the hooks"):
        data.select("h.1")


def test_dictionaries_share_the_forward_passes_of_a_stream():
    model = create_model()
    data = collect(model, hook=[BLOCK, NORM, MLP], **SMALL_BUFFER | {"buffer_bytes": 40_000})
    sae, transcoder = create_autoencoder(), dp.Transcoder(32, dp.TopK(3), batch_size=32, random_state=0)
    short_sae, paired = create_autoencoder(max_rows=100), data.select(NORM, MLP)
    calls = record_calls(model, "transformer.wte")
    data.fit_dictionaries((sae, data), (transcoder, paired), (short_sae, data), epochs=3)

    assert sum(calls) == 3 * len(data.tokens)
    assert [each._cursor.rows for each in (sae, transcoder, short_sae)] == [3 * data.n_rows, 3 * data.n_rows, 100]
    assert (sae.max_rows, sae.metadata["hook"], transcoder.metadata["target_hook"]) == (None, BLOCK, MLP)
    assert sae.score(data) > short_sae.score(data)


@pytest.mark.parametrize("architecture", HOOKS)
def test_equal_hooks_denote_the_input_and_the_output_of_a_module(architecture):
    _, norm, mlp = HOOKS[architecture]
    relative_path = mlp.partition(".")[2]
    data = collect(create_model(architecture), hook=relative_path, target_hook=relative_path)
    assert data.metadata == {"hook": norm, "target_hook": mlp, "context_size": CONTEXT_SIZE}


def test_cache_is_reused_and_completed_but_never_mixed(tmp_path, monkeypatch):
    monkeypatch.setattr("deltaprop.language.store._TOKENS_PER_SHARD", 40 * CONTEXT_SIZE)
    model = create_model().bfloat16()
    first = collect(model, cache_directory=tmp_path)
    expected, paths = read_rows(first), sorted(tmp_path.glob("shard-*"))
    shard = safetensors.safe_open(paths[1], "numpy")
    np.testing.assert_array_equal(shard.get_tensor("tokens"), first.tokens[40:80])
    np.testing.assert_array_equal(read_rows(dp.Activations(tmp_path)), expected)

    paths[0].unlink()
    calls = record_calls(model, "transformer.wte")
    np.testing.assert_array_equal(read_rows(collect(model, cache_directory=tmp_path)), expected)
    assert calls[1:] == [1, 40]  # One sequence is compared with a stored shard.
    for message, options in {
        "is from another model": {"model": create_model(seed=1).bfloat16()},
        "has other tokens": {"texts": create_texts(seed=1)},
        "has other hooks": {"hook": MLP},
    }.items():
        with pytest.raises(ValueError, match=f"{paths[0].name} {message}"):
            collect(**{"model": model} | options, cache_directory=tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_cache_of_equal_weights_is_rejected_if_the_outputs_or_the_rows_differ(dtype, tmp_path):
    model, tokenizer = (
        create_model().to(getattr(pytest.importorskip("torch"), dtype)),
        copy.deepcopy(create_tokenizer()),
    )
    collect(model, cache_directory=tmp_path)
    tokenizer.pad_token = "a"
    with pytest.raises(ValueError, match="other special tokens"):
        collect(model, tokenizer=tokenizer, cache_directory=tmp_path)
    model.get_submodule(MLP).register_forward_hook(lambda _module, _inputs, output: output + 1)
    with pytest.raises(ValueError, match=f"has other outputs of {BLOCK}"):
        collect(model, cache_directory=tmp_path)


def test_rejected_run_adds_no_shard_to_an_incomplete_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("deltaprop.language.store._TOKENS_PER_SHARD", 40 * CONTEXT_SIZE)
    collect(cache_directory=tmp_path)
    (first_shard := min(tmp_path.glob("shard-*"))).unlink()
    with pytest.raises(ValueError, match="is from another model"):
        collect(create_model(seed=1), cache_directory=tmp_path)
    assert not first_shard.exists()


def test_concurrent_runs_compute_each_shard_once(tmp_path):
    models, barrier = [create_model(), create_model()], threading.Barrier(2, timeout=60)
    calls = [record_calls(model, "transformer.wte") for model in models]
    write_missing_shards = ShardCache.write_missing_shards

    def write_after_barrier(cache, token_batches):
        barrier.wait()
        return write_missing_shards(cache, token_batches)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr(ShardCache, "write_missing_shards", write_after_barrier)
        first, second = pool.map(lambda model: collect(model, cache_directory=tmp_path), models)
    assert calls[0][1:] + calls[1][1:] == [len(first.tokens)]
    np.testing.assert_array_equal(read_rows(first), read_rows(second))


def test_file_names_are_read_as_files_and_not_as_texts(tmp_path):
    texts, names = create_texts(3), [str(tmp_path / name) for name in ("a.txt", "b.json", "c.ndjson")]
    for name, text in zip(names, texts, strict=True):
        Path(name).write_text(text if name.endswith(".txt") else json.dumps({"text": text}))
    np.testing.assert_array_equal(collect(texts=names).tokens, collect(texts=texts).tokens)
    with pytest.raises(FileNotFoundError, match="absent.txt"):
        collect(texts=[names[0], "absent.txt"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_byte_order_mark_selects_the_encoding(encoding, tmp_path):
    (path := tmp_path / "corpus.txt").write_bytes("\ufeffthé 猫\r\nend".encode(encoding))
    assert list(iter_documents([path], None)) == ["thé 猫\nend"]


@pytest.mark.parametrize(
    ("encoding", "message"), [("utf-16-le", "has null"), ("utf-32", "has null"), ("cp1252", "is not UTF-8")]
)
def test_other_encoding_is_rejected(encoding, message, tmp_path):
    (path := tmp_path / "corpus.txt").write_bytes("thé end".encode(encoding))
    with pytest.raises(ValueError, match=f"corpus.txt {message}"):
        list(iter_documents([path], None))


def test_padding_does_not_change_the_rows_of_a_bidirectional_model():
    options = {"model": create_model("bert"), "texts": [[1, 2, 3, 4]], "hook": "encoder.layer.0"}
    np.testing.assert_allclose(read_rows(collect(**options)), read_rows(collect(**options, context_size=4)), atol=1e-4)


def test_model_without_a_head_has_no_spliced_loss():
    data = collect(create_model().transformer, hook="h.0")
    with pytest.raises(ValueError, match="GPT2Model has no language-model head"):
        create_autoencoder(max_iter=1, device="numpy").fit(data).evaluate(data)


def test_two_views_as_inputs_and_targets_keep_the_metadata_and_the_splice():
    data = collect(hook=[NORM, MLP])
    transcoder = dp.Transcoder(32, dp.TopK(3), max_iter=1, device="numpy").fit(data, data.select(MLP))
    assert transcoder.metadata == {"hook": NORM, "target_hook": MLP, "context_size": CONTEXT_SIZE}
    expected = transcoder.evaluate(data.select(NORM, MLP))
    assert transcoder.evaluate(data, data.select(MLP)).ce_loss_spliced == expected.ce_loss_spliced


def test_dictionaries_read_stored_activations_without_the_model(tmp_path):
    model, sae = create_model(), create_autoencoder(device="numpy")
    data = collect(model, cache_directory=tmp_path)
    calls = record_calls(model, "transformer.wte")
    data.fit_dictionaries((sae, data), epochs=2)
    assert (calls, sae._cursor.rows, sae.metadata["hook"]) == ([], 2 * data.n_rows, BLOCK)


@pytest.mark.parametrize("sparsity", [dp.MatryoshkaBatchTopK(3, [4, 16]), dp.JumpReLU(target_l0=3)])
def test_transcoder_resumes_exactly_from_the_middle_of_a_stream(sparsity, tmp_path):
    def save_step(model):
        model.save(tmp_path / str(model.history_.steps[-1]))

    data = collect(hook=MLP, target_hook=MLP, **SMALL_BUFFER)
    options = {"batch_size": 32, "max_iter": 2, "log_every": 25, "random_state": 0, "device": "numpy"}
    expected = dp.Transcoder(32, sparsity, True, callbacks=[save_step], **options).fit(data)
    resumed = dp.load(tmp_path / "25", device="numpy").set_params(warm_start=True).fit(data)
    assert resumed.history_.steps[-1] > 25
    np.testing.assert_array_equal(resumed.components_, expected.components_)


def test_fit_records_what_an_export_needs(tmp_path):
    sae = create_autoencoder(max_iter=1, metadata={"owner": "me"}).fit(collect(hook=MLP)).fit(collect())
    dp.export(sae, tmp_path / "export", format="saelens")
    expected = {
        "owner": "me", "hook_name": BLOCK, "context_size": CONTEXT_SIZE, "model_class_name": "AutoModelForCausalLM",
        "prepend_bos": True, "seqpos_slice": [1, None], "exclude_special_tokens": [BOS],
    }  # fmt: skip
    metadata = json.loads((tmp_path / "export" / "cfg.json").read_text())["metadata"]
    assert {key: metadata[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hook": "transformer.h.1.mpl"}, "no module 'transformer.h.1.mpl'. The nearest .* are transformer.h.1.mlp,"),
        ({"hook": "blocks.0.hook_resid_post"}, "TransformerLens's names are not module paths"),
        ({"hook": "transformer.h"}, "never calls transformer.h, .* include transformer.h.0, transformer.h.1"),
        ({"hook": "transformer.wpe"}, "transformer.wpe does not output one vector per token"),
        ({"hook": MLP, "target_hook": NORM}, "target_hook must follow hook"),
        ({"hook": NORM, "target_hook": NORM}, "The input of transformer.h.0.ln_2 is not the output of a module"),
        ({"context_size": 33}, "context_size=33 exceeds the model's 32 positions"),
        ({"texts": ["", ""]}, "texts has no tokens"),
        ({"texts": "a long text " * 100}, "not the path of a file"),
        ({"texts": [{"body": "a"}]}, r"Item 0 of texts has no column 'text'.*\['body'\]"),
        ({"texts": [[1, 300]]}, "token id 300, but the model has 257"),
        ({"tokenizer": None}, "Pass tokenizer"),
    ],
)
def test_invalid_argument_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        collect(**options)


def test_missing_file_is_named():
    with pytest.raises(FileNotFoundError, match="absent.txt"):
        collect(texts=Path("absent.txt"))
