from tuner.space import Schedule
from tuner.trial import Failure, Measurement, Trial, fastest, winner, winners

A, B, C = (Schedule({"rows": rows}) for rows in (1, 2, 3))


def timed(schedule, relative, noise=0.0, seconds=1.0):
    return Trial(schedule, Measurement(seconds, relative, noise))


def test_trials_rank_by_their_time_relative_to_the_control():
    history = [timed(A, 1.0), timed(B, 0.8, seconds=9.0), Trial(C, Failure("crash", "")), Trial(C), timed(B, 0.9)]
    assert fastest(history, 5) == [B, A]


def test_a_tie_keeps_the_incumbent():
    assert winner([timed(A, 1.0), timed(B, 0.995)], incumbent=A).schedule == A
    assert winner([timed(A, 1.0), timed(B, 0.96, noise=0.05)], incumbent=A).schedule == A
    assert winner([timed(A, 1.0), timed(B, 0.96)], incumbent=A).schedule == B


def test_an_incumbent_that_fails_is_replaced():
    failed = Trial(A, Failure("wrong_result", ""))
    assert winner([failed, timed(B, 1.2)], incumbent=A).schedule == B
    assert winner([failed], incumbent=A) is None


def test_a_rival_may_be_served_but_is_never_the_jobs_result():
    finals = [timed(A, 1.0), timed(B, 0.5), timed(C, 0.8)]
    assert winners(finals, rivals={B}, default=A, stored=B) == (B, C)
    assert winners(finals, rivals=(), default=A, stored=None) == (B, B)
    assert winners([timed(A, 1.0), Trial(C, Failure("crash", ""))], rivals={A}, default=A, stored=None) is None
