"""The features that must give one process's run under every split. A new feature is one more row."""

from helpers import GAN, POINTS, TESTS, hook

# An epoch is 8 + 8 + 1 samples, so its last batch leaves two of three ranks empty.
COMMON = ["train.drop_last=false", "train.max_steps=10", "log.every=3", "train.ema_decay=0.7"]
CHAT = TESTS / "fixtures" / "chat.jsonl"  # 17 rows to train on, and 2 held out
GPT = ["model=gpt", "model.n_layer=1", "model.n_embd=8", "model.n_head=2", "log.sample_tokens=4"]
IMAGES = TESTS / "fixtures" / "release_7943b0c" / "images"
GENTLE = ["optimizer=sgd", "optimizer.lr=0.02"]
MATCHING = ["data=points", "model=towers", "task=matching"]
RESNET = ["data=masks", "model=tiny_resnet", "task=segmentation", *GENTLE]
ROLLOUTS = [*POINTS, "task=guessing", "eval.metric=val/reward"]
ROLLOUTS += ["train.rollout.samples=7", "train.rollout.batch_size=2", "train.rollout.updates=3"]
FEATURES = {
    "muon and a task's own weights": ["optimizer=gmuon", "task=tempered", "data.train.noisy=true", "data.train.seed=2"],
    "context noise and hooks": [
        *POINTS,
        "task=denoising",
        hook("sampler", "Sampler"),
        "eval.metric=val/spread",
        "eval.mode=min",
    ],
    "phases": [
        *GAN,
        "optimizer=gmuon",
        "scheduler@phases.critic.scheduler=linear",
        "phases.critic.start_step=2",
        "phases.critic.every=2",
    ],
    "whole-set metrics, further sets and patience": [
        *POINTS,
        "model.outputs=3",
        "task=ranking",
        "eval.metrics.auroc={_target_:torchmetrics.AUROC,task:multiclass,num_classes:3,average:none}",
        "data.val_sets.tiny={_target_:toys.Points,size:7,seed:5}",
        "data.test={_target_:toys.Points,size:19,seed:6}",
        "eval.predictions=true",
        "eval.every=2",
        "eval.mode=max",
        "eval.patience=3",
    ],
    "averaging optimizers in two phases": [
        *GAN,
        "optimizer=schedule_free",
        "optimizer.eps=1e-3",
        "optimizer@phases.critic.optimizer=schedule_free",
        "data.test={_target_:toys.Points,size:19,seed:6}",
    ],
    "segmentation": ["data=masks", "model=pixelwise", "task=segmentation", "eval.predictions=true"],
    "multi-label": ["data=labels", "model=small", "task=multi_label", "optimizer=sgd"],
    "a stream with context noise": [
        *POINTS,
        "task=denoising",
        "data.train._target_=research.PointStream",
        "data.val._target_=research.PointStream",
    ],
    "chat": [*GPT, "data=chat", f"data.path={CHAT}", "data.block_size=48"],
    "packed chat rows": [*GPT, "data=chat", f"data.path={CHAT}", "data.block_size=48", "data.pack=true"],
    "a CUDA graph, where there can be one": [*GPT, "optimizer=gmuon", "hardware.cuda_graph=true"],
    "float8": [*GPT, *GENTLE, "model.n_embd=16", "train.batch_size=2", "hardware.float8=true"],
    "images as bytes, from workers": [
        *("data=image_folder", f"data.path={IMAGES}", "data.image_size=8", "hardware.workers=1"),
        *("model=mlp", "model.width=4", *GENTLE),
    ],
    "a mixture of chat and text": [
        *GPT,
        "data=mixture",
        f"data.sources.chat={{weight:2,dataset:{{_target_:trainer.data.text.chat.chat,path:{CHAT},block_size:48}}}}",
        f"data.sources.text={{weight:1,dataset:{{_target_:trainer.data.text.text,path:{CHAT},text_field:prompt,"
        "block_size:8}}",
    ],
    "a dropout transformer, and a collate function that mixes": [
        "train.batch_size=2",
        "model=wobbly",
        "data.collate=research.swapping_collate",
    ],
    "the same from a stream": [
        "train.batch_size=2",
        "model=wobbly",
        "data.collate=research.swapping_collate",
        "data.train._target_=research.TokenStream",
    ],
    "a ResNet in micro-batches": [*RESNET, "train.batch_size=2"],
    "a ResNet with synchronised BatchNorm": RESNET,
    "a loss over the whole batch": [*MATCHING, "eval.predictions=true"],
    "the same with dropout, BatchNorm and a phase": [
        *MATCHING,
        "train.batch_size=2",
        "train.drop_last=true",
        "model.dropout=0.3",
        "model.batchnorm=true",
        "optimizer=sgd",
        "optimizer.lr=0.01",
        "optimizer@phases.mix.optimizer=sgd",
        "phases.mix.match='mix.*'",
    ],
    "ramps and a late layer": [
        *MATCHING,
        "optimizer=gmuon",
        "ramps.decay={key:optimizer.weight_decay,to:0.5,curve:cosine}",
        "ramps.momentum={key:optimizer.momentum,to:0.5,start_step:2,end_step:7}",
        "ramps.ema={key:train.ema_decay,to:1}",
        "ramps.beta={key:task.beta,to:-2}",
        "param_groups.rules=[{match:'towers.1.*',start_step:6},{match:'mix.*',start_step:2}]",
    ],
    "examples/contrastive": ["data=garments", "model=two_towers", "task=clip", "train.batch_size=2", *GENTLE],
    "examples/self_distillation": [
        *("data=garments", "model=student", "task=dino", *GENTLE),
        "hooks.teacher._target_=examples.self_distillation.dino.FollowTheStudent",
        "ramps.decay={key:optimizer.weight_decay,to:0.4,curve:cosine}",
        "ramps.momentum={key:task.momentum,to:1,curve:cosine}",
        "ramps.temperature={key:task.temperature,to:0.2}",
        "param_groups.rules=[{match:last_layer,start_step:5}]",
    ],
    "settings carried from a base": [
        *GPT,
        *("model.n_embd=16", "model.tie_embeddings=true", "optimizer=gmuon", "optimizer.lr=0.01"),
        *("optimizer.weight_decay=0.1", "lr_scaling.base.model.n_embd=8", "lr_scaling.base.train.max_steps=5"),
    ],
    "token shards, masked documents, grouped queries and z-loss": [
        *GPT,
        *("data=tokens", f"data.path={TESTS / 'fixtures' / 'shards'}", "data.block_size=12", "data.dtype=uint8"),
        *("data.mask_documents=true", "data.end_token=0", "model.n_kv_head=1", "task.z_loss=0.1"),
    ],
    "a mirror and kept checkpoints": [
        "checkpoint.mirror='file://${hydra:runtime.output_dir}_mirror'",
        "checkpoint.keep_every=3",
    ],
    "skipped spikes": [
        *(*POINTS, "task=classification", "optimizer=sgd", "optimizer.lr=0.001"),
        *("train.skip_spikes=1", "train.max_steps=75", "eval.every=30", "checkpoint.every=30"),
    ],
    "sample weights, and any number of rows a sample": [
        "data.sample_weights._target_=research.by_index",
        "task=nodes",
        "eval.predictions=true",
    ],
    "rollouts, stopped in the middle of one": [*ROLLOUTS, "task.draws_globally=true", "eval.predictions=true"],
    "rollouts from a stream, with a phase and an objective that training logs": [
        *ROLLOUTS,
        *("data.train._target_=research.PointStream", "train.rollout.batch_size=null", "eval.metric=rollout/reward"),
        *("optimizer@phases.last.optimizer=sgd", "phases.last.match='*bias'"),
    ],
    "a draw of the samples, evaluated and saved by epoch": [
        *("train.max_samples=13", "eval.every=epoch", "checkpoint.every=epoch"),
    ],
    "overfitting": ["train.debug=overfit"],
    "mixup and cutmix": [
        *POINTS,
        "task=classification",
        "data.train._target_=data_parts.Pictures",
        "data.val._target_=data_parts.Pictures",
        "model._target_=data_parts.picture_net",
        "data.mix_images={mixup_alpha:0.8,cutmix_alpha:1.0}",
    ],
}
# Each of its runs takes seconds more.
COMPILED = {
    "compiled blocks": [*GPT, "model.n_layer=2", "model.dropout=0.2", "train.batch_size=2", "hardware.compile=true"]
}
