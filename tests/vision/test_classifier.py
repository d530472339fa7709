import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.transforms.functional import to_tensor

import difflab as dl
from difflab.attacks import water_attack
from difflab.examples import CAT
from difflab.vision import Classifier, load_photo
from difflab.vision.photo import to_picture


@pytest.fixture(scope="module")
def imagenet():
    return Classifier(timm.create_model("test_resnet"))


@pytest.mark.parametrize("name", ["vgg16.tv_in1k", "resnet18.a1_in1k", "vit_base_patch16_384.augreg_in21k_ft_in1k"])
@pytest.mark.parametrize("crop_mode", [None, "border"])
def test_preprocessing_matches_timms_own(name, crop_mode):
    identity = nn.Identity()
    identity.pretrained_cfg = timm.get_pretrained_cfg(name).to_dict() | ({"crop_mode": crop_mode} if crop_mode else {})
    photo = load_photo(CAT, (256, 320))
    stock = timm.data.create_transform(**timm.data.resolve_model_data_config(identity))(to_picture(photo))
    assert (Classifier(identity)(photo[None])[0] - stock).abs().mean() < 0.01  # 8-bit rounding


def test_any_module_is_differentiated_through_its_preprocessing(device):
    model = nn.Sequential(nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.Tanh(), nn.Flatten(), nn.Linear(72, 3))
    classifier = Classifier(model, labels=["a", "b", "c"], input_size=(3, 8, 8), crop_pct=0.8, mean=(0.5,) * 3).to(
        device
    )
    assert {"inputs[0]", "module.model.0.weight"} <= dl.gradcheck(
        classifier, torch.rand(2, 3, 20, 30).to(device)
    ).keys()


def test_a_plain_module_sees_the_images_as_they_are():
    images = torch.rand(1, 3, 4, 5)
    assert torch.equal(Classifier(nn.Flatten())(images), images.flatten(1))


@pytest.mark.parametrize(
    ("name", "index"),
    [("goldfish", 1), (" GoldFish ", 1), ("Carassius_auratus", 1), ("335", 335), (0, 0), ("tabby", 281)],
)
def test_a_class_by_name_synonym_or_index(imagenet, name, index):
    assert imagenet.class_index(name) == index


@pytest.mark.parametrize(
    ("name", "message"),
    [("goldfsh", "nearest are: goldfish"), ("crane", "134 .* or 517"), ("1000", "0 to 999"), (-1, "0 to 999")],
)
def test_an_unclear_class_gets_suggestions(imagenet, name, message):
    with pytest.raises(ValueError, match=message):
        imagenet.class_index(name)


def test_an_unknown_model_gets_suggestions():
    with pytest.raises(ValueError, match=r"nearest in timm are: resnet18\.a1_in1k"):
        Classifier("resnet18.a1_in1kk")


def test_a_label_that_is_a_number_is_a_name():
    digits = Classifier(nn.Flatten(), labels=[2, 7, 0])
    assert [digits.class_index(name) for name in ("7", "0", 0, "1")] == [1, 2, 0, 1]


class Network(nn.Module):
    """In training, with one frozen layer."""

    def __init__(self, channels=3):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(channels, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.BatchNorm2d(4).eval())
        self.body[3].requires_grad_(False)

    def forward(self, images):
        return self.body(images).mean((2, 3))


class Checkpointed(Network):
    def forward(self, images):
        return checkpoint(super().forward, images, use_reentrant=False)


class Aliased(Network):
    def __init__(self):
        super().__init__()
        self.in_a_list = [self.body]

    def forward(self, images):
        return self.in_a_list[0](images).mean((2, 3))


def scripted():
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(Network())


def condition(network):
    tensors = network.state_dict(keep_vars=True).values()
    return [part.training for part in network.modules()], [(t.dtype, t.requires_grad, t.tolist()) for t in tensors]


@pytest.mark.parametrize("make", [Network, Checkpointed, Aliased, scripted])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_network_is_evaluated_and_left_as_it_was(make, dtype):
    network, images = make(), torch.rand(2, 3, 6, 6, dtype=dtype)
    before, reference = condition(network), Network().eval().to(dtype)
    reference.load_state_dict(network.state_dict())
    logits = nn.Sequential(Classifier(network)).to(dtype).eval().train()(images)
    torch.testing.assert_close(logits, reference(images))
    (logits.square().sum() + reference(images).square().sum()).backward()
    torch.testing.assert_close(next(network.parameters()).grad, next(reference.parameters()).grad.float())
    assert condition(network) == before


def test_a_classifier_follows_its_network_through_training_and_errors():
    network, images = Network(), torch.rand(2, 3, 6, 6)
    classifier = Classifier(network).double()
    network(images).sum().backward()
    torch.optim.SGD(network.parameters(), 1).step()
    before = condition(network)
    with pytest.raises(RuntimeError, match="Kernel size"):
        classifier(torch.rand(1, 3, 2, 2).double())
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(classifier, [images.double()] * 30))
    assert condition(network) == before
    torch.testing.assert_close(found, [copy.deepcopy(network).double().eval()(images.double())] * 30)


@pytest.mark.slow
def test_a_network_in_training_compiles_whole():
    network, images = Network(), torch.rand(2, 1, 6, 6)
    before, classifier = condition(network), Classifier(network)
    compiled = torch.compile(classifier, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(images), classifier(images))
    assert condition(network) == before


def test_an_attack_leaves_a_grey_network_as_it_was():
    network = Network(channels=1)
    before = condition(network)
    found = water_attack(load_photo(CAT, 16)[None].double(), network, iterations=2, steps=4)
    assert found.iterations.tolist() == [2]
    assert condition(network) == before
    assert all(weight.grad is None for weight in network.parameters())


class Digits(nn.Linear):
    def forward(self, images):
        return super().forward(images.view(-1, 36))


@pytest.mark.parametrize(
    "make", [lambda: Network(1), lambda: nn.Sequential(nn.Flatten(), nn.Linear(36, 4)), lambda: Digits(36, 4)]
)
def test_a_grey_network_gets_grey(make):
    network, picture = make().eval(), to_picture(torch.rand(3, 6, 6))
    classifier, grey = Classifier(network, mean=0.5, std=[0.25]), to_tensor(picture.convert("L"))[None]
    expected = network((grey - 0.5) / 0.25)
    for images in (grey, grey.expand(-1, 3, -1, -1)):
        assert torch.equal(classifier(images), expected)
    torch.testing.assert_close(classifier(to_tensor(picture)[None]), expected, atol=0.02, rtol=0)
    torch.testing.assert_close(classifier.judge(picture), expected[0].softmax(0), atol=0.01, rtol=0)


@pytest.mark.parametrize("make", [Network, lambda: nn.Sequential(nn.Flatten(), nn.Linear(108, 4))])
def test_a_colour_network_gets_grey_in_each_channel(make):
    classifier, grey = Classifier(make(), mean=[0.1, 0.2, 0.3]), torch.rand(2, 1, 6, 6)
    assert torch.equal(classifier(grey), classifier(grey.repeat(1, 3, 1, 1)))


def test_a_grey_timm_model_has_the_mean_of_its_normalisation():
    model, picture = timm.create_model("test_resnet", in_chans=1).eval(), to_picture(torch.rand(3, 160, 160))
    classifier, grey = Classifier(model, crop_pct=1.0, mean=(0.3, 0.4, 0.8)), to_tensor(picture.convert("L"))[None]
    expected = model((grey - 0.5) / 0.5)
    torch.testing.assert_close(classifier(grey), expected)
    torch.testing.assert_close(classifier.judge(picture.convert("L")), expected[0].softmax(0))


@pytest.mark.parametrize("make", [Network, Checkpointed, Aliased, scripted])
def test_freezing_a_classifier_stops_its_gradients_and_leaves_the_network(make):
    network, images = make(), torch.rand(2, 3, 6, 6, requires_grad=True)
    before, classifier = condition(network), Classifier(network).requires_grad_(False)
    classifier(images).square().sum().backward()
    assert condition(network) == before
    assert all(weight.grad is None for weight in network.parameters())
    logits = classifier.requires_grad_()(images)
    slope, _ = torch.autograd.grad(logits.square().sum(), [images, next(network.parameters())])
    torch.testing.assert_close(images.grad, slope)
    assert condition(network) == before
