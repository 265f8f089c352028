"""Saves in the pool's own folder, of which each host has only its ranks' parts."""

from clusters.lab import pulled

SETUP = """%%distributed
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
step, own = 0, torch.zeros(2, requires_grad=True)
"""
LOOP = """%%distributed --save-every 1
for step in range(1, 10):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    own.data += float("nan") if (rank, step) == (2, 5) else rank
"""


def test_every_host_keeps_the_last_save_that_is_finite_on_all_hosts(login, ssh_config):
    login.run(f"%dist_init --hosts gpu1:2,gpu2:1 --ssh-config {ssh_config}")
    for cell in (SETUP, "%dist_save model optimizer step own", LOOP):
        login.run(cell)
    assert "last finite one" in login.run("%dist_restore").text
    assert pulled(login, "(step, own.tolist())") == [(4, [0, 0]), (4, [4, 4]), (4, [8, 8])]
