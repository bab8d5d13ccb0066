"""The dashboard: the files in `static`, and the routes under /v1/dashboard that only they call."""

from fastapi import APIRouter

from service.dashboard import form, jobs, pages, workloads

router = APIRouter(include_in_schema=False)
router.include_router(pages.router)
for _topic in (jobs, workloads, form):
    router.include_router(_topic.router, prefix="/v1/dashboard")
