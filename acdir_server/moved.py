"""Where released modules, functions and classes are now. `imports.py` keeps their old imports working.

A key is an old module or `module:name`, and its value is the present one. A module's row covers all its names that
have no row of their own. Paths are relative to this package, as are `networks` and `metrics`.
"""

MOVED: dict[str, str] = {
    # The engine
    "engine.backends": "engine.loading.backends",
    "engine.devices": "engine.loading.devices",
    "engine.encoder": "engine.running.encoder",
    "engine.loading:Models": "engine.loading.models:Models",
    "engine.loading:load_models": "engine.loading.models:load_models",
    "engine.memory": "engine.loading.memory",
    "engine.packing": "engine.running.packing",
    "engine.replays": "engine.running.cuda_graphs",
    "engine.runner": "engine.running.runner",
    "engine.warmup": "engine.loading.warmup",
    # Decoding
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
    "api.replies:Reply": "api.replies:ReplyBuilder",
    "cluster.link:Task": "cluster.link:PendingJob",
    "evaluation.local_source:fingerprint": "identity:fingerprint",
    "endpoint": "client.responses",
    "endpoint:base_url": "client.address:base_url",
    "endpoint:bearer": "client.address:bearer",
    "endpoint:shown_url": "client.address:shown_url",
    # Evaluation
    "metrics.scorers:Verdict": "metrics.scorers:Score",
    "metrics.scorers:last_boxed": "metrics.extraction:last_boxed",
    # Training
    "training.demo_data:Feed": "training.demo_data:BatchQueue",
}
