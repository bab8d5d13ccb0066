"""The life cycle of a job, whatever its kind. What differs by kind is asked of `service.policies`.

submit      stores the job, and gives it its tasks once the boards are known
placement   finds those boards
step        adds a task's next round: the opening one, then search rounds, then the final one
planning    proposes the rounds of a search
leases      hand a round's stage to a board, and take it back
reports     store what a board found
ending      picks a task's result, promotes it, and ends the job
"""
