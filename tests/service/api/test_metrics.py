from prometheus_client.parser import text_string_to_metric_families


def test_metrics_count_the_work_and_name_no_job_or_board(rig):
    job = rig.tune(rig.board("secret-name"), 5)
    rig.submit(lengths=[9])
    rig.step()
    text = rig.http.get("/metrics").text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = {(sample.name.removeprefix("ragtune_"), *sample.labels.values()): sample.value for sample in samples}
    assert (values["jobs", "succeeded"], values["jobs", "queued"], values["trials",]) == (1, 1, 5)
    assert values["rounds", "alpha-avx2", "queued"] == values["boards", "alpha-avx2", "online"] == 1
    assert values["http_request_seconds_count", "GET", "/v1/jobs/{id}", "200"] == values["database_up",] == 1
    assert job.id not in text and "secret-name" not in text
