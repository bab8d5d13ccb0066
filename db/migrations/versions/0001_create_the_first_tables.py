"""Create the first tables."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

LONG = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "blobs",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("size", LONG, nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("data", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("digest", name=op.f("pk_blobs")),
    )
    op.create_table(
        "devices",
        sa.Column("id", LONG, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("backend", sa.Text(), nullable=False),
        sa.Column("device_class", sa.Text(), nullable=False),
        sa.Column("target", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("cpus", LONG, nullable=False),
        sa.Column("memory_bytes", LONG, nullable=False),
        sa.Column("timing", sa.Text(), nullable=False),
        sa.Column("version", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("last_seen_at", sa.Double(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_devices")),
        sa.UniqueConstraint("name", name=op.f("uq_devices_name")),
    )
    op.create_index("ix_devices_device_class", "devices", ["device_class"])

    op.create_table(
        "workloads",
        sa.Column("hash", sa.Text(), nullable=False),
        sa.Column("operator_hash", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("operator", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("profile", sa.JSON(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("shapes", sa.JSON(none_as_null=True), nullable=False),
        sa.PrimaryKeyConstraint("hash", name=op.f("pk_workloads")),
    )
    op.create_index("ix_workloads_operator_hash", "workloads", ["operator_hash"])

    op.create_table(
        "jobs",
        sa.Column("number", LONG, nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("idempotency_key", sa.Text(), nullable=True),
        sa.Column("request_digest", sa.Text(), nullable=False),
        sa.Column("workload_hash", sa.Text(), nullable=False),
        sa.Column("budget_trials", LONG, nullable=True),
        sa.Column("budget_seconds", sa.Double(), nullable=True),
        sa.Column("devices", sa.JSON(), nullable=False),
        sa.Column("threads", LONG, nullable=False),
        sa.Column("strategy", sa.Text(), nullable=False),
        sa.Column("seed", LONG, nullable=False),
        sa.Column("fix", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("schedule", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("priority", LONG, nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("bad_input", sa.Boolean(), nullable=False),
        sa.Column("trials_done", LONG, nullable=False),
        sa.Column("event_count", LONG, nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.Column("started_at", sa.Double(), nullable=True),
        sa.Column("finished_at", sa.Double(), nullable=True),
        sa.ForeignKeyConstraint(["workload_hash"], ["workloads.hash"], name=op.f("fk_jobs_workload_hash")),
        sa.PrimaryKeyConstraint("number", name=op.f("pk_jobs")),
        sa.UniqueConstraint("id", name=op.f("uq_jobs_id")),
        sa.UniqueConstraint("idempotency_key", name=op.f("uq_jobs_idempotency_key")),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_jobs_state_number", "jobs", ["state", "number"])
    op.create_index("ix_jobs_workload_hash_number", "jobs", ["workload_hash", "number"])

    op.create_table(
        "events",
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("number", LONG, autoincrement=False, nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("data", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name=op.f("fk_events_job_id")),
        sa.PrimaryKeyConstraint("job_id", "number", name=op.f("pk_events")),
    )
    op.create_table(
        "tasks",
        sa.Column("id", LONG, nullable=False),
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("workload_hash", sa.Text(), nullable=False),
        sa.Column("device_class", sa.Text(), nullable=False),
        sa.Column("device_id", LONG, nullable=True),
        sa.Column("target", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("threads", LONG, nullable=False),
        sa.Column("generator_version", LONG, nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("deadline", sa.Double(), nullable=True),
        sa.Column("step_due_at", sa.Double(), nullable=True),
        sa.Column("step_requests", LONG, nullable=False),
        sa.Column("round_count", LONG, nullable=False),
        sa.Column("trials_done", LONG, nullable=False),
        sa.Column("phases", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("control_digest", sa.Text(), nullable=True),
        sa.Column("baseline_trial_id", LONG, nullable=True),
        sa.Column("best_trial_id", LONG, nullable=True),
        sa.ForeignKeyConstraint(["control_digest"], ["blobs.digest"], name=op.f("fk_tasks_control_digest")),
        sa.ForeignKeyConstraint(["device_id"], ["devices.id"], name=op.f("fk_tasks_device_id")),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name=op.f("fk_tasks_job_id")),
        sa.ForeignKeyConstraint(["workload_hash"], ["workloads.hash"], name=op.f("fk_tasks_workload_hash")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_tasks")),
    )
    op.create_index("ix_tasks_job_id", "tasks", ["job_id"])
    op.create_index("ix_tasks_state_deadline", "tasks", ["state", "deadline"])
    op.create_index("ix_tasks_step_due_at", "tasks", ["step_due_at"])
    op.create_index(
        "ix_tasks_workload_hash_device_class_threads", "tasks", ["workload_hash", "device_class", "threads"]
    )

    op.create_table(
        "rounds",
        sa.Column("id", LONG, nullable=False),
        sa.Column("task_id", LONG, nullable=False),
        sa.Column("device_class", sa.Text(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("stage", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("attempt", LONG, nullable=False),
        sa.Column("lapses", LONG, nullable=False),
        sa.Column("device_id", LONG, nullable=True),
        sa.Column("queued_at", sa.Double(), nullable=False),
        sa.Column("woken_at", sa.Double(), nullable=False),
        sa.Column("lease_expires_at", sa.Double(), nullable=True),
        sa.Column("finished_at", sa.Double(), nullable=True),
        sa.ForeignKeyConstraint(["device_id"], ["devices.id"], name=op.f("fk_rounds_device_id")),
        sa.ForeignKeyConstraint(["task_id"], ["tasks.id"], name=op.f("fk_rounds_task_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_rounds")),
    )
    op.create_index("ix_rounds_state_device_class_queued_at", "rounds", ["state", "device_class", "queued_at"])
    op.create_index("ix_rounds_task_id_state", "rounds", ["task_id", "state"])

    op.create_table(
        "trials",
        sa.Column("id", LONG, nullable=False),
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("task_id", LONG, nullable=False),
        sa.Column("round_id", LONG, nullable=False),
        sa.Column("role", sa.Text(), nullable=False),
        sa.Column("number", LONG, nullable=True),
        sa.Column("schedule", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("predicted", sa.Double(), nullable=True),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("detail", sa.Text(), nullable=True),
        sa.Column("bundle_digest", sa.Text(), nullable=True),
        sa.Column("device_id", LONG, nullable=True),
        sa.Column("seconds", sa.Double(), nullable=True),
        sa.Column("relative", sa.Double(), nullable=True),
        sa.Column("noise", sa.Double(), nullable=True),
        sa.Column("error", sa.Double(), nullable=True),
        sa.Column("by_batch_size", sa.JSON(none_as_null=True), nullable=True),
        sa.Column("phases", sa.JSON(none_as_null=True), nullable=False),
        sa.Column("finished_at", sa.Double(), nullable=True),
        sa.ForeignKeyConstraint(["bundle_digest"], ["blobs.digest"], name=op.f("fk_trials_bundle_digest")),
        sa.ForeignKeyConstraint(["device_id"], ["devices.id"], name=op.f("fk_trials_device_id")),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name=op.f("fk_trials_job_id")),
        sa.ForeignKeyConstraint(["round_id"], ["rounds.id"], name=op.f("fk_trials_round_id")),
        sa.ForeignKeyConstraint(["task_id"], ["tasks.id"], name=op.f("fk_trials_task_id")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_trials")),
        sqlite_autoincrement=True,
    )
    op.create_index("ix_trials_bundle_digest", "trials", ["bundle_digest"])
    op.create_index("ix_trials_device_id", "trials", ["device_id"])
    op.create_index("ix_trials_job_id_number", "trials", ["job_id", "number"])
    op.create_index("ix_trials_round_id", "trials", ["round_id"])
    op.create_index("ix_trials_task_id", "trials", ["task_id"])

    op.create_table(
        "bests",
        sa.Column("id", LONG, nullable=False),
        sa.Column("workload_hash", sa.Text(), nullable=False),
        sa.Column("operator_hash", sa.Text(), nullable=False),
        sa.Column("device_class", sa.Text(), nullable=False),
        sa.Column("threads", LONG, nullable=False),
        sa.Column("generator_version", LONG, nullable=False),
        sa.Column("trial_id", LONG, nullable=False),
        sa.Column("baseline_trial_id", LONG, nullable=False),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["baseline_trial_id"], ["trials.id"], name=op.f("fk_bests_baseline_trial_id")),
        sa.ForeignKeyConstraint(["trial_id"], ["trials.id"], name=op.f("fk_bests_trial_id")),
        sa.ForeignKeyConstraint(["workload_hash"], ["workloads.hash"], name=op.f("fk_bests_workload_hash")),
        sa.PrimaryKeyConstraint("id", name=op.f("pk_bests")),
    )
    op.create_index("ix_bests_baseline_trial_id", "bests", ["baseline_trial_id"])
    op.create_index("ix_bests_operator_hash_device_class_id", "bests", ["operator_hash", "device_class", "id"])
    op.create_index("ix_bests_trial_id", "bests", ["trial_id"])
    op.create_index(
        "ix_bests_workload_hash_device_class_threads_id", "bests", ["workload_hash", "device_class", "threads", "id"]
    )
