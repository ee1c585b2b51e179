# Mean squared error; reports MAE and RMSE
_target_: trainer.tasks.Regression
