# For GPUs: vLLM writes the replies, and REG stands in front of it. It needs `pip install "ray[llm]"`.
# The model is at /llm with no key, so let only the rest through to other machines.
http_options:
  host: 127.0.0.1
  port: 8000
logging_config:
  enable_access_log: false
applications:
  - name: llm
    route_prefix: /llm
    import_path: ray.serve.llm:build_openai_app
    args:
      llm_configs:
        - model_loading_config:
            model_id: writer
            model_source: Qwen/Qwen3-8B  # or a folder that `reg export` wrote
          engine_kwargs:
            max_model_len: 8192
            enable_prefix_caching: true
          deployment_config:
            autoscaling_config: {min_replicas: 1, max_replicas: 4}
  - name: reg
    route_prefix: /
    import_path: reg.serving.app:build
    args:
      run: runs/retriever
      llm_url: http://127.0.0.1:8000/llm/v1
      llm_model: writer
