"""/healthz"""

from fastapi import APIRouter

from db.clock import now
from ragtune.version import VERSION
from service.api.parameters import TheService

router = APIRouter(tags=["health"])


@router.get("/healthz")
def get_health(service: TheService) -> dict[str, str]:
    """200 if the database answers."""
    with service.read() as session:
        now(session)
    return {"status": "ok", "version": VERSION}
