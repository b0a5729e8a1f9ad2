# The same, in front of your own LLM. Its key is REG_LLM_API_KEY in the environment of each node.
http_options:
  host: 127.0.0.1
  port: 8000
logging_config:
  enable_access_log: false
applications:
  - name: reg
    import_path: reg.serving.app:build
    args:
      run: runs/retriever
      llm_url: http://127.0.0.1:8001/v1
      llm_model: HuggingFaceTB/SmolLM2-135M-Instruct
