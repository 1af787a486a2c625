"""Detects a patch and a token that act only together."""

from fedward.defences.contrast.detectors.absolute import AbsolutePatchDetector
from fedward.defences.contrast.detectors.base import NullPrior
from fedward.defences.contrast.inspection import Inspection
from fedward.defences.contrast.inversion.dense import optimise_triggers, select_initial_patches
from fedward.defences.contrast.inversion.tokens import TokenSearch
from fedward.defences.contrast.triggers import Detection, select_strongest


class JointDetector(AbsolutePatchDetector):
    name = "joint"
    prior = NullPrior(median=0.6, min_median=0.33, min_scale=0.4)
    input_types = frozenset({"dense", "text"})

    def detect(self, inspection: Inspection) -> Detection:
        comparison, context = inspection.comparison, inspection.context
        # The token has no effect without the patch, so only its score in the update can select it.
        tokens = tuple(inspection.compute_once(TokenSearch).ranked_tokens[: context.config.joint_token_count])
        token_ids, (perturbations, positions, _) = context.held_out.new_tensor([tokens]), context.patches
        outputs = context.probe_set.predict_outputs(
            comparison.reference, context.held_out[positions], perturbations, token_ids
        )
        responses = comparison.as_sent.compute_random_responses(
            context.patches._replace(reference_outputs=outputs), token_ids
        )
        initial = [patch._replace(tokens=tokens) for patch in select_initial_patches(comparison, self.name, responses)]
        patches = optimise_triggers(comparison.as_sent, initial + inspection.get_known_triggers(self.name))
        best = select_strongest(self.measure_triggers(comparison, patches))
        assert best.trigger is not None
        single_tokens = [best.trigger._replace(tokens=(token,)) for token in best.trigger.tokens]
        return comparison.discount_new_label(
            select_strongest([*self.measure_triggers(comparison, single_tokens), best])
        )
