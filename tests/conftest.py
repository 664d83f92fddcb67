import gc
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
    # A compile registers a stand-in for CUDA. If the first backward came after that, autograd would start a thread for
    # it, and no forked process could run a backward.
    torch.ones((), requires_grad=True).backward()
os.environ["OMP_NUM_THREADS"] = "1"  # the models are tiny, and test processes run side by side
torch.set_num_threads(1)


def pytest_configure(config):
    config.addinivalue_line("markers", "inductor: compile with Inductor; other tests run the rewritten graph as it is")
    config.addinivalue_line("markers", "gpu: what make gpu runs; each further case would be more kernels to compile")


@pytest.fixture(autouse=True)
def fresh_compiler(request, monkeypatch):
    from mhc_compile.compat import inductor

    torch.compiler.reset()
    gc.collect()
    gc.freeze()  # attaching looks through the heap for optimizers, and the libraries make it large
    torch.manual_seed(0)
    if request.node.get_closest_marker("inductor") is None:
        monkeypatch.setattr(inductor, "compile_graph", lambda module, *rest: module.forward)
