# Della (Princeton): jobs name no partition, and the QOS follows from the time that they ask for.
# Drawn from Princeton's guides, and not run there. Confirm it with `clusterrun cluster check`.
# The longest time is from a page that is older than the GPU nodes.
forbid: [qos]
limits: {time: 144h}
