"""Where released modules, functions and classes are now. `imports.py` keeps their old imports working.

A key is an old module or `module:name`, and its value is the present one. A module's row covers all its names that
have no row of their own. Paths are relative to this package, as are `networks` and `metrics`.
"""

MOVED: dict[str, str] = {
    # The engine
    "engine.backends": "engine.loading.backends",
    "engine.devices": "engine.loading.devices",
    "engine.encoder": "engine.running.encoder",
    "engine.encoder:graph_sizes": "engine.loading.budget:graph_sizes",
    "engine.loading:Models": "engine.loading.models:Models",
    "engine.loading:load_models": "engine.loading.models:load_models",
    "engine.loading.memory:graph_sizes": "engine.loading.budget:graph_sizes",
    "engine.memory": "engine.loading.memory",
    "engine.packing": "engine.running.packing",
    "engine.replays": "engine.running.cuda_graphs",
    "engine.replays:Replays": "engine.running.cuda_graphs:GraphCache",
    "engine.report:STATS_SCHEMA_VERSION": "engine.stats_row:STATS_SCHEMA_VERSION",
    "engine.report:settings_row": "engine.stats_row:settings_row",
    "engine.runner": "engine.running.runner",
    "engine.warmup": "engine.loading.warmup",
    # Decoding
    "decoding.decision": "decoding.outputs",
    "decoding.decision:Decision": "decoding.outputs:PendingOutputs",
    "decoding.rows:Rows": "decoding.rows:LogitRows",
    "decoding.sequence:Feed": "decoding.cache:View",
    "decoding.sequence:Outcome": "decoding.work:StepOutput",
    "decoding.sequence:Turn": "decoding.work:Query",
    "decoding.unmask:Needs": "decoding.sampling_plan:SamplingPlan",
    "decoding.unmask:row_settings": "decoding.sampling_plan:row_settings",
    "decoding.upload": "engine.running.upload",
    "decoding.upload:Parcel": "engine.running.upload:StagingBuffer",
    # Networks
    "networks.kernels.fp8": "networks.layers.fp8",
    "networks.kernels.fp8:Fp8Kernels": "networks.kernels.fused:Fp8Kernels",
    "networks.llada": "networks.layers.transformer",
    "networks.llada:LLaDA": "networks.layers.transformer:Transformer",
    "networks.llada_actor:LLaDAActor": "networks.transformer_actor:TransformerActor",
    "networks.llada_config": "networks.families.llada",
    "networks.llada_store:load_llada": "networks.transformer_store:load_transformer",
    "networks.llada_store:random_llada": "networks.transformer_store:random_transformer",
    "networks.llada_store:save_llada": "networks.transformer_store:save_transformer",
    "networks.rotary": "networks.layers.rotary",
    "networks.slots:Slots": "networks.kv_cache:KVCache",
    "networks.kernels.plain:Draw": "networks.kernels.sampling:Draw",
    # The API and its clients
    "commands:LOG_LEVEL_VARIABLE": "logs:LOG_LEVEL_VARIABLE",
    "commands:set_up_logging": "logs:set_up_logging",
    "api.replies:Reply": "api.replies:ReplyBuilder",
    "cluster.link:Task": "cluster.link:PendingJob",
    "evaluation.local_source:fingerprint": "identity:fingerprint",
    "endpoint": "client.responses",
    "endpoint:base_url": "client.address:base_url",
    "endpoint:bearer": "client.address:bearer",
    "endpoint:shown_url": "client.address:shown_url",
    # Evaluation
    "evaluation.summary:check_served": "evaluation.same_run:check_served",
    "evaluation.report:Outcome": "evaluation.comparison:CellResult",
    "evaluation.sources:Reply": "evaluation.sources:Completion",
    "metrics.scorers:Verdict": "metrics.scorers:Score",
    "metrics.scorers:last_boxed": "metrics.extraction:last_boxed",
    # Training
    "training.demo_data:Feed": "training.demo_data:BatchQueue",
}

# For a class at its present place: the released name of each attribute that was renamed, and the present one.
RENAMED_ATTRIBUTES: dict[str, dict[str, str]] = {
    "decoding.outputs:PendingOutputs": {"outcomes": "wait"},
    "decoding.rows:LogitRows": {
        "turns": "queries",
        "positions_by_turn": "positions_by_query",
        "place_in_turn": "place_in_query",
    },
    "decoding.sequence:Sequence": {"feed": "view", "turn": "query"},
    "engine.running.runner:Runner": {"replays": "graphs"},
}
