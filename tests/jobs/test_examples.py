"""Every example, at a small size."""

import math
import re
import shutil
from pathlib import Path

import pytest

from launching import EXAMPLES, QUICK
from tolerances import ADAMW_ROUNDING

pytestmark = pytest.mark.examples


@pytest.fixture(autouse=True)
def no_warnings(tmp_path):
    yield
    for log in tmp_path.glob("output-*.txt"):
        assert "ddp: warning" not in log.read_text()


def losses(job, pattern=r"loss (\S+)"):
    return [float(loss) for loss in re.findall(pattern, job.succeed().output)]


def test_the_own_loop_learns_the_same_at_any_rank_count(start):
    alone, together = (losses(start([EXAMPLES / "own_loop.py"], n, env=QUICK)) for n in (0, 2))
    assert together == pytest.approx(alone * 2, abs=2e-4)  # each is printed to 4 decimals
    assert alone[0] < 0.5


@pytest.mark.repeat
@pytest.mark.parametrize("name", ["with_hugging_face", "with_lightning"])
def test_a_framework_on_our_backend_equals_one_process(start, name):
    jobs = [start([EXAMPLES / f"{name}.py"], ranks).succeed() for ranks in (0, 2)]
    alone, together = (losses(job, r"final loss (\S+)") for job in jobs)
    assert "20 steps on 2 ranks" in jobs[1].output
    # Hugging Face trains with AdamW, and a loss may differ ten times as much as a weight.
    assert together == pytest.approx(alone, abs=10 * ADAMW_ROUNDING)
    assert alone[0] < 0.5


@pytest.mark.repeat
def test_the_wgan_grows_and_resumes_to_the_same_picture(start, tmp_path):
    from PIL import Image

    wgan = [EXAMPLES / "wgan.py", "volumes", "--make-data", "--epochs", 2]
    assert "side 16  epoch 2" in start(wgan, ranks=2, env=QUICK).succeed().output
    undisturbed = Image.open(tmp_path / "run/samples.png").copy()
    assert undisturbed.size == (576, 576)
    assert len(undisturbed.getcolors()) > 10
    # As if it had been killed in the middle of the second size.
    for checkpoint in sorted(tmp_path.glob("run/checkpoints-16/step-*"))[1:]:
        shutil.rmtree(checkpoint)
    (tmp_path / "run/samples.png").unlink()
    resumed = start(wgan, ranks=2, env=QUICK).succeed()
    assert "resuming after step 5" in resumed.output
    assert "side 8 " not in resumed.output
    assert Image.open(tmp_path / "run/samples.png").tobytes() == undisturbed.tobytes()


@pytest.fixture(scope="module")
def pretrained():
    from huggingface_hub import snapshot_download

    name, files = "distilbert/distilbert-base-uncased", ["*.json", "*.txt", "model.safetensors"]
    try:
        return Path(snapshot_download(name, allow_patterns=files))
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def bert_losses(start, pretrained, samples, epochs):
    sizes = ["--samples", samples, "--batch-size", 6, "--micro-batch", 2, "--epochs", epochs]
    return losses(start([EXAMPLES / "bert.py", "--model", pretrained, *sizes], ranks=2))


@pytest.mark.repeat
def test_bert_is_fine_tuned(start, pretrained):
    found = bert_losses(start, pretrained, samples=8, epochs=3)
    assert len(found) == 3
    assert found[-1] < found[0] - 0.03


def test_bert_takes_a_last_batch_of_one_sample(start, pretrained):
    # Rank 1 waits while rank 0 has the last of the 7 training samples. If that happened in several
    # epochs, rank 0 would rightly be named as slow.
    found = bert_losses(start, pretrained, samples=9, epochs=1)
    # A new classifier guesses, at a loss of ln 2. Leaving a sample out would take a seventh of
    # that away, and the tolerance is half as much.
    assert found == [pytest.approx(math.log(2), rel=1 / 14)]


@pytest.mark.repeat
def test_a_missing_vocabulary_is_reported_once(start, pretrained, tmp_path):
    (tmp_path / "bare").mkdir()
    for name in ("config.json", "model.safetensors"):
        (tmp_path / "bare" / name).symlink_to(pretrained / name)
    job = start([EXAMPLES / "bert.py", "--model", "bare"], ranks=2).finish()
    assert job.returncode != 0
    assert job.output.count("Cannot load bare") == 1, job.output
    assert "Traceback" not in job.output


@pytest.mark.repeat
def test_the_pipeline_equals_one_process(start):
    assert "weights that one process got" in start([EXAMPLES / "pipeline.py"]).succeed().output


@pytest.mark.repeat
def test_fewer_microbatches_than_stages_are_refused(start):
    job = start([EXAMPLES / "pipeline.py", "--microbatches", 1], ranks=2).finish()
    assert job.returncode != 0
    assert job.output.count("cannot fill 2 stages") == 1, job.output


@pytest.mark.repeat
def test_the_channel_parallel_convolution_equals_one_process(start):
    job = start([EXAMPLES / "channel_parallel.py"])
    # Both are printed to 6 decimals, and a float32 loss near 2 is rounded by 2e-7 for each term.
    assert losses(job) == pytest.approx(losses(job, r"one process (\d\S+)"), abs=1e-5)
    assert re.findall(r"(\d) samples", job.output) == ["9", "2"] * 5
    assert "weights that one process got" in job.output
