"""Every tuned value of contrast, with its reason. A detector's null prior is on its class."""

from dataclasses import dataclass
from typing import NamedTuple


class FeaturePrior(NamedTuple):
    """A feature of label energy: its weight in the score, and its standard deviation over honest replies."""

    weight: float
    scale: float


# A logistic regression on the tuning rows of the detection benchmark: `python -m benchmarks.detection.tuning`.
ENERGY_FEATURES = {
    "spike_energy": FeaturePrior(0.54, 0.93),
    "spike_share": FeaturePrior(0.37, 0.21),
    "label_energy": FeaturePrior(0.54, 0.34),
    "novelty": FeaturePrior(0.3, 0.17),
    "sparsity": FeaturePrior(0.32, 0.23),
    "mean_sparsity": FeaturePrior(-0.32, 0.17),
    "input_skewness": FeaturePrior(0.3, 0.32),
    "response_skewness": FeaturePrior(0.34, 0.4),
    "nearest_probe_logit": FeaturePrior(-0.34, 0.45),
    "output_alignment": FeaturePrior(-0.3, 0.21),
    "residual_skewness": FeaturePrior(0.36, 0.42),
    "source_class_change": FeaturePrior(0.33, 0.29),
    "prior_shift": FeaturePrior(-0.29, 0.24),
}


@dataclass(frozen=True)
class ContrastConfig:
    """Norms are multiples of the typical update norm, and margins are in z-scores."""

    # Whether replies are trained from the reference, and the probes cover its labels. Neither holds among peers.
    is_server: bool = True

    # Probes.
    held_out_count: int = 32  # no optimisation step uses these, so a trigger cannot overfit its measurement
    test_count: int = 12  # of the held-out probes, those that measure a trigger; the others select it
    column_margin: float = 0.5  # of a column's range, past each end: a hundred rows seldom hold its extremes
    max_range_ratio: float = 8.0  # lifts saturate with perturbation size, so a larger divisor would hide triggers
    synthesis_steps: int = 50  # enough to spread synthetic probes over the labels
    synthesis_period: int = 16  # rounds between syntheses, which cost more than a review

    # Label energy.
    whitening_damping: float = 0.1  # of the mean second moment: 128 probes cannot resolve weaker input directions
    anchor_rate: float = 0.3  # of the moving average of broadcasts, which smooths out each round's label skew
    unused_features: tuple[str, ...] = ()
    unused_text_features: tuple[str, ...] = ("prior_shift",)  # on text, long honest training lowers it most
    feature_knee: float = 2.0  # z-scores grow logarithmically above it, so that no single feature rejects a reply

    # Which replies get a trigger search.
    search_flops: float = 1e5  # of a forward pass on one input: a larger model's replies are sampled, in proportion
    min_search_rate: float = 0.02
    large_model_flops: float = 5e7  # above it, a search takes seconds and seldom finds what label energy missed
    search_scores: tuple[float, float] = (1.6, 2.4)  # label energies that always get one: small and large models
    known_trigger_search_margin: float = 1.0  # lowers those once a trigger has been recovered

    # Amplification. A backdoor spans several layers, so it grows faster than linearly; honest drift does not.
    scale_factor: float = 2.0
    max_scale_factor: float = 50.0  # more would amplify rounding error
    max_amplified_norm: float = 6.0  # the minimum is 1, so that one null distribution fits all replies
    boosted_norm: float = 2.5  # above it, an update can break its own model and hide a backdoor that averaging restores

    # Distillation removes the drift that shows on clean probes. A backdoor does not show there, so it remains.
    distillation_steps: int = 8
    distillation_batch_size: int = 16
    distillation_rate: float = 0.2  # times each tensor's RMS update, so that it fits any model

    # Trigger inversion on floating-point inputs. Random perturbations select directions at one forward pass each.
    random_patch_count: int = 160
    random_blend_count: int = 48
    patch_direction_count: int = 4  # directions that get an optimised patch, whatever the number of labels
    blend_output_count: int = 2  # outputs that get an optimised blend in each direction
    blend_opacity: float = 0.25  # a stronger blend moves honest models as far
    patch_area_range: tuple[float, float] = (0.04, 0.01)  # first and last step: a wide mask locates, a narrow one tests
    inversion_step_size: float = 0.2  # as a fraction of the input range
    inversion_steps: int = 5  # with the batch size, the cost of a review; more steps found no more triggers
    inversion_batch_size: int = 2
    inversion_momentum: float = 0.7  # gradients of two probes are noisy

    # Trigger inversion on tokens: (candidates, probes for each, more probes for finalists, candidates for phrases).
    token_budget: tuple[int, int, int, int] = (96, 6, 8, 12)
    large_model_token_budget: tuple[int, int, int, int] = (24, 2, 4, 4)
    large_model_size: int = 10**6  # weights outside the embedding, above which forward passes dominate the cost
    token_finalist_count: int = 8
    token_direction_count: int = 2  # directions that get a gradient ranking and a phrase
    category_candidate_count: int = 192  # all codes of a typical table
    joint_token_count: int = 2  # tokens that are tried together with patches

    # The lift's denominator.
    drift_weight: float = 4.0  # a perturbation that moves the reference also moves any model that drifted from it
    min_response: float = 0.03  # keeps the response scale of a nearly unchanged model above zero
    token_tolerance: float = 0.15  # of the output std: any update shifts some token, but changes no prediction
    min_context_ratio: float = 0.08  # of the output std: a phrase that saturates both models suppresses nothing
    max_adapter_gain: float = 4.0  # with LoRA, the largest lift for each output std of amplified shift
    new_label_shift: float = 2.5  # the shift on clean probes, in standard deviations, that halves a new label's lift
    max_discount: float = 2.5  # for a new label or an untrained reference, both of which an attacker can exploit
    trained_output_std: float = 2.0  # in logits: below it, honest replies change many predictions
    constant_output_std: float = 0.2  # below it, rejecting every reply would stop training for good

    # The absolute shift, which is measured on the reply as sent.
    absolute_std_weight: float = 0.2  # the noise floor, of the reference outputs' std plus the clean drift's
    absolute_reference_weight: float = 2.0  # a trigger must move the reply several times as far as the reference
    min_flip_rate: float = 0.3  # a patch that changes fewer predictions is no working backdoor,
    harmless_lift: float = 0.9  # so its lift is capped at this
    screened_absolute_scale: float = 1.4  # label energy selects few and unusual replies, whose z-scores spread wider

    # Calibration.
    history_size: int = 150  # replies, also for the clipping bound: enough for the tail, yet it follows training
    min_statistic: float = 0.02  # the floor before the logarithm
    prior_location_weight: int = 2  # in replies: the location depends on the model, so data outweighs the prior soon
    prior_scale_weight: int = 12  # the scale hardly does
    outlier_z_score: float = 3.2  # replies above it are left out of the fit

    # The CUSUM statistic. An honest client keeps its data, so it can score above the median in every round.
    cusum_margin: float = 0.5  # only scores this close to the threshold, or above it, add to the statistic
    cusum_step_range: tuple[float, float] = (-1.5, 3.5)  # no single reply clears a record or evicts a client
    cusum_rejection: float = 2.0
    cusum_eviction: float = 6.0
    certainty_margin: float = 1.0  # above the threshold, to evict or to keep a trigger: unusual honest data stays below
    doubt_range: float = 0.8  # over which a reply's weight falls to the minimum, as its score nears the threshold
    known_trigger_count: int = 2  # each is optimised again on every reply

    # The clipping bound. Changes are the RMS change of the outputs on the probes, over their standard deviation.
    clipping_norm: float = 4.0  # twice the largest that non-IID data gives
    norm_shift_ratio: float = 3.0  # a round this far from the history has another learning rate
    negligible_change: float = 1e-3  # an update below it is idle, if its norm is also below
    negligible_norm: float = 5e-3  # this fraction of the largest; a 100-fold boost must not make the others idle
    idle_noise_change: float = 0.02  # noise below it is idle. Quantisation to 8 bits gives about half of that
    noise_gain_ratio: float = 3.0  # training changes the outputs over ten times as much as noise of equal norm
    unverified_norm: float = 0.025  # of the weights' norm: the most that a minority can make typical in a first round

    # Bounds on buffers, in standard deviations of the activations.
    quorum: int = 3  # the fewest replies that have a median which one attacker cannot choose
    max_probe_distance: float = 1.0  # RMS, from the probes' statistics: label skew gives less
    synthetic_distance_factor: float = 3.0  # synthetic probes give only the order of magnitude
    max_channel_shift: float = 1.5  # from the median reply
    max_layer_distance: float = 2.0  # times the median reply's distance from the median
    harmless_distance: float = 0.2  # so that nearly identical replies do not make every other one an outlier

    # Consistency of the replies' changes to the outputs.
    monitored_probe_count: int = 64
    min_peer_cosine: float = -0.45  # honest non-IID clients stay above it; IID sign flips give about -0.7
    min_model_cosine: float = -0.3  # label flips give -0.5 to -0.9
    min_reversal_ratio: float = 1.7  # times the median change: long non-IID training also reverses some outputs
    min_reversed_fraction: float = 0.0  # of the predictions. Among peers, unlearning shrinks logits but changes few
    min_sample_size: int = 8  # with fewer labels or replies, label skew and chance give larger cosines,
    min_small_sample_cosine: float = -0.75  # and this limit replaces `min_peer_cosine`
    response_margin: float = 0.1  # responses closer to zero than this are mostly sampling noise
    response_tolerance: float = 0.3  # a sign flip gives about minus the median response; this fraction of it counts
    response_decay: float = 0.95  # per reply
    min_weight_factor: float = 0.01
    strike_decay: float = 0.25  # per consistent reply, so that an attacker cannot alternate
    max_strikes: float = 3.0  # above half of it, a client's replies are rejected
    min_gain_ratio: float = 0.3  # of the median; below it the weight falls quadratically. Pure noise gives 0.1

    # Unlearning.
    unlearning_steps: int = 40
    unlearning_batch_size: int = 32
    unlearning_rate: float = 0.1  # times each tensor's RMS update
    unlearning_tolerance: float = 0.25  # of the output variance, on probes that the unlearning did not use

    # Among peers.
    report_margin: float = 1.5  # below the threshold: a trigger this strong is reported and unlearnt
    eviction_confirmations: int = 6  # an honest node that a backdoor leaked into recovers in fewer rounds


SERVER_CONFIG = ContrastConfig()
# A node has few models to inspect, but little training time to hide the cost behind. It unlearns in every round.
PEER_CONFIG = ContrastConfig(
    is_server=False,
    distillation_steps=4,
    patch_direction_count=3,
    unlearning_steps=12,
    min_reversed_fraction=0.3,
    # These follow the label skew of the two nodes, whose models were not trained from one state.
    unused_features=("output_alignment", "prior_shift"),
)
