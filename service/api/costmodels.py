"""/v1/costmodels"""

from fastapi import APIRouter

from service.api.paging import Page
from service.api.parameters import TheService
from service.costmodels.report import CostModelView, report

router = APIRouter(prefix="/v1/costmodels", tags=["cost models"])


@router.get("")
def list_cost_models(service: TheService) -> Page[CostModelView]:
    """For each back end: the model in use, how it ranks workloads that it never saw, and the latest versions."""
    with service.read() as session:
        return Page(items=report(session), next=None)
