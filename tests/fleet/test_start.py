from benchmarks.fleet.cluster import cluster


def test_a_search_process_waits_for_a_database_that_is_restarting(until):
    def has_logged(text):
        search.check()
        return any(text in record["message"] for record in search.records())

    with cluster() as fleet:
        fleet.postgres.crash()
        search = fleet.search()
        until(lambda: has_logged("cannot use the database"))
        fleet.postgres.start()
        until(lambda: has_logged("is ready"))
