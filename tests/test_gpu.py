"""The paths of a GPU. `make test-gpu` runs those that are marked, here and in other files."""

import faiss
import numpy as np
import pytest
import torch
from support import DEVICES, ON_A_GPU, command, dialogue

import reg
from reg.attributes.classifier import Classifier, TorchNetwork
from reg.config.training import Retriever
from reg.doctor import devices
from reg.generation.generator import Generator
from reg.retrieval import compressed, vectors
from reg.retrieval.encoder import Encoder


@pytest.mark.parametrize("workers", [1, 2])
def test_a_run_is_trained_and_replies(tiny, tmp_path, workers):
    if torch.cuda.device_count() < workers:
        pytest.skip(f"needs {workers} GPUs")
    options = ["device=gpu", f"workers={workers}", "precision=auto", f"joint.model={tiny}/llama", "joint.fsdp=true"]
    process = command("train", tiny / "config.yaml", "--out", tmp_path, *options)
    assert process.returncode == 0, process.stderr
    assert reg.load(tmp_path).reply(dialogue("I lost my job.")).text


@pytest.mark.gpu
@pytest.mark.skipif(not faiss.get_num_gpus(), reason="needs faiss-gpu and a GPU")
def test_a_large_shard_finds_the_same_on_a_gpu():
    keys = np.random.default_rng(0).normal(size=(4000, 16)).astype("f")
    index = vectors.build(keys, Retriever(exact_up_to=100))
    on_gpu = compressed.for_search(index)
    assert on_gpu is not index
    assert np.mean(on_gpu.search(keys, 1)[1] == index.search(keys, 1)[1]) > 0.98


@pytest.mark.parametrize("device", DEVICES)
def test_the_doctors_work_succeeds_on_the_device(device):
    found = [probe(torch.device(device)) for probe in (devices.training, devices.engines, devices.search)]
    assert (found[0].startswith("the CPU"), f"torch on {device}" in found[1]) == (device == "cpu", True)


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=ON_A_GPU)])
def test_the_encoder_and_a_tagger_give_what_they_do_on_the_cpu(tiny, device):
    texts = ["i lost my job", "what a good day it was"]
    encoder = Encoder.pretrained(str(tiny / "encoder"), 16)
    assert np.allclose(encoder.embed_texts(texts), encoder.to(device).embed_texts(texts), atol=1e-3)
    network = Classifier.pretrained(str(tiny / "encoder"), 0).network()
    assert np.allclose(TorchNetwork(network, "cpu")(texts), TorchNetwork(network, device)(texts), atol=1e-3)


@pytest.mark.parametrize("name", ["t5", "llama", "encoder", "tagger"])
def test_a_model_puts_its_inputs_on_its_own_device(tiny, name):
    """The meta device stands in for a GPU. It holds no values, so the model stops where it would read them."""
    rows = [[3, 4, 1], [5, 1]]
    if name == "encoder":
        model, arguments = Encoder.pretrained(str(tiny / name), 16), [rows]
    elif name == "tagger":
        model, arguments = Classifier.pretrained(str(tiny / "encoder"), 0), [rows]
    else:
        model, arguments = Generator.pretrained("g1.model", str(tiny / name), 0), [rows, rows]

    def stop(module, positional, named):
        raise StopIteration({value.device.type for value in (*positional, *named.values()) if torch.is_tensor(value)})

    next(model.to("meta").children()).register_forward_pre_hook(stop, with_kwargs=True)
    with pytest.raises(StopIteration) as stopped:
        model(*arguments)
    assert stopped.value.value == {"meta"}
