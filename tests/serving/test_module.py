"""`QuantizedBags` inside PyTorch, and among threads."""

import copy
import io
import math
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import embank
from embank import Batch, QuantizedBags, quantize
from embank.errors import BatchError, ConfigError, IdError, RangeError, UsageError
from tests.support.reference import assert_same_bits, random_batch, run_python
from tests.support.serving import MIXED, check_lookup, float_bags, holding, served


class Scorer(nn.Module):
    def __init__(self, bags):
        super().__init__()
        self.bags, self.head = bags, nn.Linear(64, 1, device=bags.device)

    def forward(self, ids, offsets, weights=None):
        return self.head(self.bags(Batch(ids, offsets, weights)))


def pruned_table(device="cpu"):
    return quantize(holding(torch.randn(9, 64)), "int4", keep={"t": [1, 2, 5, 8]}, device=device)


def test_writes_equal_quantizing_afresh(device):
    source, keep = float_bags(), {"item": [5, 1, 2]}
    bags, values = quantize(source, MIXED, keep=keep, device=device), torch.randn(3, 11)
    bags.write("item", [5, 2, 5], values)
    source.write("item", [5, 2, 5], values)
    source.write("user", [3], torch.randn(1, 16))
    fresh = quantize(source, MIXED, keep=keep, device=device)
    bags.write("user", [3], fresh.stored()["user"].rows[3:4])
    bags.write("user", [], torch.zeros(0, 16))
    assert_same_bits(bags.state_dict(), fresh.state_dict())
    check_lookup(bags, random_batch(bags))


def test_a_refused_write_changes_nothing():
    bags = pruned_table()
    before = copy.deepcopy(bags.state_dict())
    for ids, values, error, message in [
        ([1, 5], torch.tensor([[0.0], [math.nan]]).expand(2, 64), RangeError, "row 5 of table 't' has NaN"),
        ([1, 5], torch.tensor([[0], [255]]).byte().expand(2, 36), RangeError, "row 5 of table 't' has a scale"),
        ([1, 3], torch.zeros(2, 64), IdError, "id 3 at position 1 was pruned"),
        ([1, 9], torch.zeros(2, 64), IdError, "id 9 at position 1 is outside"),
        ([1, 2], torch.zeros(2, 36), BatchError, r"values of shape \(2, 64\)"),
    ]:
        with pytest.raises(error, match=message):
            bags.write("t", ids, values)
    assert_same_bits(bags.state_dict(), before)


@pytest.mark.native
@pytest.mark.parametrize("mapped", [False, True])
def test_lookups_see_whole_writes_and_whole_swaps(device, tmp_path, mapped):
    bags = quantize(holding(torch.zeros(2000, 64)), "fp16", device=device)
    if mapped:
        bags.save(tmp_path)
        bags = QuantizedBags.open(tmp_path, device=device)
    batch, done = Batch.from_dict({"t": torch.arange(20_000) % 2000}).to(device), threading.Event()

    def look_up():
        seen = set()
        while not done.is_set():
            low, high = map(float, bags(batch).aminmax())
            assert low == high
            seen.add(low)
        return seen

    with ThreadPoolExecutor(3) as pool:
        readers = [pool.submit(look_up) for _ in range(3)]
        try:
            for value in range(1, 60):
                bags.write("t", torch.arange(2000), torch.full((2000, 64), float(value)))
                if value % 20 == 0:
                    bags.load_state_dict(bags.state_dict())
        finally:
            done.set()
    assert len(set().union(*(reader.result() for reader in readers))) > 2


def saved_and_loaded(bags):
    torch.save(bags, buffer := io.BytesIO())
    buffer.seek(0)
    return torch.load(buffer, weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda bags: pickle.loads(pickle.dumps(bags)), saved_and_loaded])
def test_copies_are_equal_and_apart(device, clone):
    bags = served(device, pruned=True, output_dtype=torch.float16)
    twin, batch = clone(bags), random_batch(bags)
    before = bags(batch)
    bags.write("user", range(20), torch.zeros(20, 16))
    assert_same_bits(twin(batch), before)


def test_state_dict(device):
    bags = served(device, pruned=True)
    assert list(bags.state_dict()) == ["user.int8", "item.int4", "item.remap", "tag.fp16", "tag.remap"]
    other = quantize(float_bags(seed=1), MIXED, keep={"item": [0], "tag": [1]}, device=device)
    batch = random_batch(bags)
    bags.load_state_dict(other.state_dict())
    assert_same_bits(bags(batch), other(batch))
    damaged = {**served(pruned=True).state_dict(), "tag.fp16": torch.full((150, 6), 255, dtype=torch.uint8)}
    with pytest.raises(RuntimeError, match="row 0 of table 'tag' has NaN"):
        bags.load_state_dict(damaged)
    with pytest.raises(RuntimeError, match="together"):
        bags.load_state_dict(served().state_dict(), strict=False)
    assert_same_bits(bags(batch), other(batch))
    with pytest.raises(RuntimeError, match=r'Missing key.*"user\.bf16"'):
        quantize(float_bags(), "bf16").load_state_dict(quantize(float_bags(), "fp16").state_dict())


def test_a_checkpoint_of_a_whole_serving_model(tmp_path):
    models, arrays = [Scorer(pruned_table()) for _ in range(2)], (torch.arange(9), torch.tensor([0, 4, 9]))
    embank.save(tmp_path, models[0])
    embank.load(tmp_path, models[1])
    assert_same_bits(models[1](*arrays), models[0](*arrays))


def test_dtypes_meta_and_closing():
    bags = served(pruned=True)
    batch, state = random_batch(bags), bags.state_dict()
    expected = bags(batch)
    assert_same_bits(bags.half()(batch)[0], expected[0].half())
    with pytest.raises(ConfigError):
        bags.double()
    with pytest.raises(UsageError, match="shared memory"):
        bags.share_memory()
    bags.float().close()
    for call in (lambda: bags(batch), lambda: bags.read("user", [0]), lambda: bags.save("nowhere")):
        with pytest.raises(UsageError, match="meta"):
            call()
    bags.load_state_dict(state, assign=True)
    assert_same_bits(bags(batch), expected)


def test_inference_mode_and_weights_that_need_a_gradient(tmp_path):
    with torch.inference_mode():
        bags = served(pruned=True)
        bags.save(tmp_path)
        opened, batch = QuantizedBags.open(tmp_path), random_batch(bags, weighted=True)
        expected = bags(batch)
        bags.write("user", [0], bags.read("user", [1]))
    batch.weights = batch.weights.clone().requires_grad_()
    assert_same_bits(opened(batch), expected)
    for module in (bags, opened):
        module.write("user", [0], torch.ones(1, 16))
        with pytest.raises(UsageError, match="detach"):
            module(batch)[0].sum().backward()


@pytest.mark.native
def test_compile_follows_writes_and_swaps_without_recompiling(device):
    torch.compiler.reset()
    model = Scorer(pruned_table(device))
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (7, 5, 8):
        arrays = torch.arange(count), torch.tensor([0, 2, count]), torch.rand(count).requires_grad_()
        arrays = [array.to(device) for array in arrays]
        with torch.compiler.set_stance("default" if count == 7 else "fail_on_recompile"):
            assert_same_bits(compiled(*arrays), model(*arrays))
        model.bags.load_state_dict(pruned_table().state_dict())
        model.bags.write("t", [1], torch.randn(1, 64))
    with pytest.raises(UsageError, match="detach"):
        compiled(*arrays).sum().backward()


def test_compile_with_unpooled_features_in_inference_mode():
    bags = served(pruned=True)
    batch = Batch.from_dict({name: [[1, 2], [5]] for name in bags.features})
    with torch.inference_mode():
        assert_same_bits(torch.compile(bags, fullgraph=True, backend="aot_eager")(batch), bags(batch))


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.long)])
def test_an_exported_program_holds_its_rows(tmp_path, strict):
    pruned_table().save(tmp_path / "tables")
    model, ids = Scorer(QuantizedBags.open(tmp_path / "tables")), {0: torch.export.Dim("ids")}
    example = torch.tensor([1, 2, 3]), torch.tensor([0, 1, 3])
    torch.export.save(
        torch.export.export(model, example, dynamic_shapes=(ids, None), strict=strict), tmp_path / "model.pt2"
    )
    code = """
        import sys, torch, embank
        program = torch.export.load(sys.argv[1]).module()
        print(program(torch.tensor([8, 5, 4, 3, 2]), torch.tensor([0, 3, 5])).tolist())
    """
    expected = model(torch.tensor([8, 5, 4, 3, 2]), torch.tensor([0, 3, 5]))
    assert run_python(code, tmp_path / "model.pt2").strip() == str(expected.tolist())
