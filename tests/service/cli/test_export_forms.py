"""`ragtune export` writes history, or a bundle as C, or a bundle's source, and never mixes them."""

import pytest
from click.testing import CliRunner

from service.cli import main


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("k.ragtune", "--c DIR or --source DIR"),
        ("k.ragtune --out k.ragtune", "--c DIR or --source DIR"),
        ("--c out", "name the bundle"),
        ("k.ragtune --c out --out k.ragtune", "without --out"),
        ("k.ragtune --c out --format csv --job a", "without --format or --job"),
        ("k.ragtune --c out --source out", "without --source"),
        ("k.ragtune --c out --token secret", "without --token"),
        ("k.ragtune --source out --threads 2", "without --threads"),
        ("--out k.ragtune --threads 2", "--threads is for `export BUNDLE --c DIR`"),
        ("--out k.ragtune --device alpha", "--device is for `export BUNDLE --c DIR`"),
    ],
)
def test_a_mix_of_forms_is_refused_and_writes_nothing(arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (bundle := tmp_path / "k.ragtune").write_bytes(b"as it was")
    result = CliRunner().invoke(main, ["export", *arguments.split()], env={"RAGTUNE_HOME": str(tmp_path / "home")})
    assert result.exit_code == 2 and words in result.output
    assert list(tmp_path.iterdir()) == [bundle] and bundle.read_bytes() == b"as it was"
