"""The tables, a module for each topic.

Whoever changes a job, or its tasks, rounds, trials or events, first locks the job's row with `db.jobs.lock`. Whoever
changes a board too changes the board first. Times are seconds since 1970 by `db.clock`.
"""

from db.models.base import Base as Base
from db.models.base import Json as Json
from db.models.bests import Best as Best
from db.models.content import Blob as Blob
from db.models.content import Build as Build
from db.models.content import Workload as Workload
from db.models.costmodels import CostModel as CostModel
from db.models.costmodels import DeviceRates as DeviceRates
from db.models.fleet import ControlTiming as ControlTiming
from db.models.fleet import Device as Device
from db.models.fleet import Token as Token
from db.models.jobs import Event as Event
from db.models.jobs import Job as Job
from db.models.jobs import Label as Label
from db.models.jobs import Round as Round
from db.models.jobs import Task as Task
from db.models.jobs import Trial as Trial
from db.models.uploads import Piece as Piece
from db.models.uploads import Upload as Upload
