"""The specialist's rival: a pretrained MobileNetV3 that is taught by the pipeline's masks alone.

It has the specialist's code, loss, views, sizing and operating point. It is not narrowed, takes one look, and gets
neither the teacher's features, nor pasted findings, nor views that are labelled afresh.
"""

import copy

from torch import Tensor, nn

from benchmarks.splits import Split
from tokenprune.cnn.specialist import Specialist
from tokenprune.fit.budget import Budget, affordable_images, seconds_an_image
from tokenprune.fit.calibration import open_request
from tokenprune.fit.lessons import Lessons
from tokenprune.fit.training import Trainer, intake_for, train_until
from tokenprune.levers.specialist import SpecialistPupil, set_scales
from tokenprune.search.contest import PLAIN, Stopwatch, builder, on_target
from tokenprune.search.finishing import settle
from tokenprune.search.job import HELD_BACK, Job

RATES, TUNING_SECONDS = (1e-3, 3e-3, 9e-3, 27e-3), 25  # for each rate; they do not count toward its minutes


class MaskPupil(SpecialistPupil):
    def __init__(self, student: Specialist, lessons: Lessons, rate: float) -> None:
        super().__init__(student, lessons)
        self.groups = [self.groups[0] | {"params": list(student.parameters()), "peak": rate}]

    def loss(self, step: int) -> Tensor:
        view = self.changes.toned(self.view(self.lessons.draw(self.batch), self.motions(), 0))
        return self.answer_loss(self.student.see(0, view.x)[0], view.answers)


def taught_cnn(model: nn.Module, images: Split, speedup: float, minutes: float) -> nn.Module:
    """The largest input that is `speedup` times faster, at the learning rate that suits these `images` best."""
    budget, request = Budget(minutes), open_request(model, images.x, None, None, images.patients)
    pace = seconds_an_image(request, budget)
    request = request.thinned(affordable_images(pace, budget))
    job = Job(model, request, speedup, 16, budget, pace, intake_for(request, HELD_BACK))
    watch = Stopwatch(job, builder(job))
    start = set_scales(watch.build(watch.largest(PLAIN)), job.fitted)
    measured, errors = on_target(start, watch), {}

    def trained(rate: float, seconds: float) -> Trainer:
        trainer = Trainer(MaskPupil(copy.deepcopy(start), job.lessons, rate), job.intake, budget)
        train_until(trainer, budget.spent + seconds)
        return trainer

    _, left = job.lessons.changes, budget.left  # the clock stops for the tuning
    for rate in RATES:
        errors[rate] = trained(rate, TUNING_SECONDS).error(job.held)
    trainer = trained(rate := min(errors, key=errors.get), left)
    fast = trainer.pupil.result()
    chosen = {"looks": [list(fast.looks[0].size)], "speedup": measured, "rate": rate, "steps": trainer.steps}
    fast.notes["compress"] = {"chosen": chosen | {"held_back_error": trainer.error(job.held)}, "tried": errors}
    settle(job, fast)
    return fast
