_target_: mlflow_tracker.MLflow
uri: sqlite:///mlflow.db  # or a server's address
experiment: hydra-trainer
