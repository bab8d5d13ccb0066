"""The search process: `python -P -m service.search_worker`. Of the service's processes, only it loads XGBoost."""

from __future__ import annotations

from service.context import Service
from service.jobs.step import run_step
from service.settings import Settings
from wire import broker, lifetime


def main() -> None:
    lifetime.start_logging()
    lifetime.exit_when_told()
    service = Service(Settings.from_environment())

    def step(task_id: int) -> None:
        run_step(service, task_id)

    broker.consume(service.broker_url, broker.SEARCH_QUEUE, broker.STEP_TASK, step)


if __name__ == "__main__":
    main()
