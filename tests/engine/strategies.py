from hypothesis import strategies as st

from acdir_server.decoding.policies import policy_names
from acdir_server.planner import Raw
from acdir_server.settings import RequestSettings
from tests.tiny import EOS, EOT

UNGATED_POLICIES = [name for name in policy_names() if name != "critic"]
prompts = st.lists(st.integers(0, 258), min_size=1, max_size=40)
schedules = st.fixed_dictionaries(
    {
        "gen_length": st.integers(1, 24),
        "block_length": st.integers(1, 10),
        "block_steps": st.integers(1, 6),
        "llada_fast_mode": st.sampled_from(["full_window", "block_cache", "dual_cache", "truncate_future"]),
        "cache_refresh_blocks": st.sampled_from([1, 0, 2]),
        "unmask_policy": st.sampled_from(["confidence", "threshold"]),
        "confidence_threshold": st.sampled_from([0.0, 0.4, 0.7, 1.0]),
        "cfg_scale": st.sampled_from([0.0, 0.0, 0.5]),
        "logits_eos_inf": st.booleans(),
        "confidence_eos_eot_inf": st.booleans(),
    }
)
remasking = st.fixed_dictionaries(
    {
        "remask_method": st.sampled_from(["count_set", "count_set", "low_confidence", "random", "actor_only"]),
        "count_logit_bias": st.sampled_from(["", "0,2,4", "0,9,0"]),
        "remask_rate": st.just(0.5),
        "max_remasks_per_step": st.sampled_from([2, 2, 1, 5]),
        "reforward_after_remask": st.booleans(),
        "deterministic_joint_argmax": st.booleans(),
        "force_remask_window": st.integers(0, 3),
        "max_total_remask_per_sample": st.sampled_from([0, 1, 5]),
        "temperature": st.sampled_from([0.0, 1.0]),
        "seed": st.integers(-5, 5),
        "max_tokens": st.sampled_from([None, 3, 11]),
        "logit_bias": st.sampled_from([{}, {EOS: 8, EOT: 8}, {64: 12, 65: 12}]),
        "stop": st.sampled_from([[], ["a"], ["ab", "ba", "aaa"]]),
    }
)
policies = st.sampled_from([{}, {}, *({"unmask_policy": name} for name in UNGATED_POLICIES)])
requests = st.tuples(prompts, st.builds(lambda *parts: parts[0] | parts[1] | parts[2], schedules, remasking, policies))


def job_of(engine, prompt, settings, suffix=None):
    return engine.planner.jobs([Raw(prompt, suffix)], RequestSettings(**settings))[0]
