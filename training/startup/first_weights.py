"""The order in which weights pass through the engine before the first step: the reference's, and then the run's own."""

from ...corpus.batches.order import BatchOrder
from ...corpus.prepare import Corpus
from ...runtime.display import Display
from ...runtime.world import World, check_ranks_agree
from ..checkpoint.resume import Resumed, check_same_reference, merge_rounding, names_another_reference
from ..config.settings import Settings
from ..engine.engine import Engine
from ..engine.loading import Base, load_adapter, load_base, load_checkpoint
from ..inputs.model import Model, open_base, open_reference_model
from ..inputs.provenance import check_adapters, sample_of
from ..inputs.same_weights import check_same_weight_files
from ..objectives.reference import REFERENCE_FILE, Reference, batches_to_come


def load_first_weights(
    settings: Settings,
    world: World,
    engine: Engine,
    model: Model,
    base: Base | None,
    resumed: Resumed | None,
    corpus: Corpus,
    order: BatchOrder,
    steps: range,
    display: Display,
) -> Reference:
    """`base` is None where the checkpoint has all weights. `steps` are those that are left."""
    control, validation = world.control, corpus.validation if settings.evaluates else None
    has_reference = settings.has_reference(vars(settings))
    reference, loaded = (
        Reference(filter(None, [corpus.train, validation]) if has_reference else [], settings.examples_together),
        None,
    )
    rounding = merge_rounding(resumed)
    if resumed and has_reference:
        reference.restore(resumed.folders, resumed.shards.manifest.model_files.get(REFERENCE_FILE), control)
        reference.source = resumed.state.reference_source
    lacking = reference.lacking(batches_to_come(corpus.train, order, steps, validation))
    renamed = any(control.gather(bool(resumed and has_reference and names_another_reference(resumed, settings))))
    if lacking or renamed:
        with control.together():
            source = open_reference_model(settings, model) or base or open_base(settings, model, display)
            if resumed:
                check_same_reference(resumed, source)
        reference.source = source.fingerprint()
        check_ranks_agree(
            world,
            {"The fingerprint of the reference": reference.source, "The manifest of its shards": source.conversion},
        )
        if settings.ref_model_adapters and not resumed:
            sample, insist = sample_of(source, model.architecture, control), settings.allow_other_base
            display.say(*check_adapters(sample, source.merged, "ref_model_adapters", insist, control))
        if lacking:
            check_same_weight_files(world, None if source is base else source, display)
            load_base(engine, loaded := source, model.architecture, settings.seed, control, rounding)
            world.supervision.begin("while computing DPO's reference", may_stall=True)
            reference.compute(lacking, engine, display)
            world.supervision.begin("while loading the weights")
    if base and base is not loaded:
        load_base(engine, base, model.architecture, settings.seed, control, rounding)
    if resumed:
        load_checkpoint(engine, resumed.shards, resumed.name, control)
        engine.optimizer.updates = resumed.state.updates
        if resumed.state.loss_scale.dynamic == engine.loss_scale.dynamic:
            engine.loss_scale = resumed.state.loss_scale
    elif model.method.continued:
        load_adapter(engine, model.method.continued, control)
    return reference
