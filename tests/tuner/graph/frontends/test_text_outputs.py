"""What a model says about text, and the import cannot honour, is refused by name."""

import pytest
from models import edit_json, import_path, write_json, write_model, write_modules
from text_models import write_colbert, write_splade

from ragtune.errors import InputError
from ragtune.runtime.text import TextCodec

EACH = "{% for message in messages %}<{{ BODY }}>{% endfor %}"


def with_template(folder, template):
    write_model(folder, head="ForPreTraining", layers=1)
    (folder / "chat_template.jinja").write_text(template)
    return folder


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (EACH.replace("BODY", "message.content | upper"), "leaves out or changes the message with the role 'user'"),
        (EACH.replace("BODY", "message.content | truncate(1000)"), "depends on the text of a message"),
        (EACH.replace("BODY", "message.content ~ strftime_now('%Y')"), "reads the date"),
        (EACH.replace("BODY", "message.content ~ task"), "variable `task`"),
        (EACH.replace("BODY", "message.content.__class__.__mro__"), "SecurityError"),
        ("{{ raise_exception('only chats') }}", "only chats"),
        ("{% for %}", "cannot be parsed"),
    ],
)
def test_a_chat_template_that_is_more_than_fixed_text_is_refused(tmp_path, template, message):
    with pytest.raises(InputError, match=f"chat template is not supported: .*{message}"):
        import_path(with_template(tmp_path / "model", template))


def test_a_prompt_needs_a_place_in_the_chat_template(tmp_path):
    template = "{% generation %}[{{ messages[-1].content }}]{% endgeneration %}"
    imported = import_path(with_template(tmp_path / "model", template))
    assert imported.text.chat.fill({"user": "{{ a }}"}) == "[{{ a }}]"
    with pytest.raises(InputError, match="no place for a prompt"):
        TextCodec(imported.text, imported.tokenizer).encode([("a",)], "a prompt")


def test_a_classifier_leaves_aside_a_template_that_takes_no_pairs(tmp_path):
    folder = write_model(tmp_path / "model", labels=2, layers=1)
    edit_json(folder / "tokenizer_config.json", chat_template="{{ messages[0].content }}")
    assert import_path(folder).text.chat is None


def test_labels_must_fit_the_head(tmp_path):
    folder = write_model(tmp_path / "model", labels=2, layers=1)
    edit_json(folder / "config.json", id2label={"0": "no", "2": "yes"})
    with pytest.raises(InputError, match=r"2 labels, but the id2label .* is for \[0, 2\]"):
        import_path(folder)


def test_a_masked_language_model_is_sparse_only_if_its_modules_say_so(tmp_path):
    folder = write_splade(tmp_path / "model")
    assert import_path(folder).graph.outputs == ("sparse_embedding", "last_hidden_state")
    write_modules(folder, ("Pooling", {}))
    with pytest.raises(InputError, match="transformer_task 'feature-extraction', not 'fill-mask'"):
        import_path(folder)
    write_modules(folder, ("SpladePooling", {}), ("SparseAutoEncoder", {}))
    with pytest.raises(InputError, match="SparseAutoEncoder is not supported at place 2"):
        import_path(folder)
    (folder / "modules.json").unlink()
    assert import_path(folder).graph.outputs == ("last_hidden_state", "sentence_embedding")


def test_a_query_expansion_that_cannot_be_honoured_is_refused(tmp_path):
    folder = write_colbert(tmp_path / "model")
    write_json(folder / "artifact.metadata", {"query_maxlen": 41})
    with pytest.raises(InputError, match="to 41 tokens, but has positions for 40"):
        import_path(folder)
    (folder / "artifact.metadata").unlink()
    edit_json(folder / "tokenizer_config.json", padding_side="left")
    with pytest.raises(InputError, match="on the left"):
        import_path(folder)
