_target_: audits.Stack
