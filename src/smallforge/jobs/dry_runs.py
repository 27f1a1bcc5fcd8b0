"""What a run would be, without making its folder."""

from smallforge.config.plan import RunPlan
from smallforge.config.request import Request
from smallforge.jobs import job
from smallforge.jobs.hooks import Hooks
from smallforge.planning.planner import Planner, gather_facts
from smallforge.planning.preview import preview_of
from smallforge.system.accelerator import Accelerator
from smallforge.system.console import log


def plan(request: Request, hooks: Hooks) -> RunPlan:
    """What the run would refuse before it trains is refused here too."""
    job.refuse_folder(request)
    if hooks.callbacks:
        hooks.callbacks(request)
    accelerator = Accelerator.for_training(request.training.device, request.training.precision)
    draft, facts = gather_facts(request, accelerator, hooks.code)
    found, (model, origin) = Planner(facts, accelerator, hooks.started, hooks.check).plan(draft)
    if hooks.export_limit:
        tokenizer = facts.corpus.vocabulary.tokenizer
        if limit := hooks.export_limit(found.settings, model, origin.transformers, tokenizer):
            log.info("This run could be exported %s.", limit)
    return found


def preview(request: Request, hooks: Hooks) -> str:
    return preview_of(*gather_facts(request, Accelerator.pick(request.training.device), hooks.code))
