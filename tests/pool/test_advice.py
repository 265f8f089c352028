from support import mistakes, scripts


@mistakes.every_mistake
def test_the_advice_names_the_cause_and_following_it_mends_the_cell(warm_pool, mistake, tmp_path):
    mistakes.check_mistake(warm_pool(2), mistake, tmp_path)


def test_a_script_gets_advice_from_its_loaders_and_its_source(tmp_path):
    job = """
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    for x in torch.utils.data.DataLoader(torch.arange(12.0).view(3, 4) * rank):
        if x.max() == 7:
            continue
        model(x).sum().backward()
    """
    scripts.write(tmp_path, job)
    said = scripts.launch(tmp_path, "--nproc-per-node", "2", "job.py").stderr
    assert "Rank 1 skipped a step" in said and "`if x.max() == 7`" in said, said
