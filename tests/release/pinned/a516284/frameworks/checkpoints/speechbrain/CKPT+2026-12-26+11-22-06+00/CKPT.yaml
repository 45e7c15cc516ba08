# yamllint disable
brain_intra_epoch_ckpt: true
clusterrun: true
end-of-epoch: false
unixtime: 1798284126.790379
