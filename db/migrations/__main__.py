"""`python -m db.migrations "add tokens"` drafts the migration from the latest revision to `db.models`."""

import sys
import tempfile

from alembic import command

from db.engine import Database
from db.migrations import alembic_config, revisions

with tempfile.TemporaryDirectory() as folder, Database(f"sqlite:///{folder}/draft.db").writer.begin() as connection:
    command.upgrade(alembic_config(connection), "head")
    command.revision(alembic_config(connection), sys.argv[1], autogenerate=True, rev_id=f"{len(revisions()) + 1:04}")
