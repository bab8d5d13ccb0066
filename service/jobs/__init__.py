"""The life cycle of a job.

submit      stores the job, and gives it a task for each device class once the boards are known
step        adds a task's next round: the opening one, then search rounds, then the final one
leases      hand a round's stage to a board, and take it back
reports     store what a board found
setbacks    retry, or set aside, a round whose board fell silent or failed
ending      picks a task's result, promotes it, and ends the job
reaper      repairs whatever a dead process or a lost message left waiting
"""
