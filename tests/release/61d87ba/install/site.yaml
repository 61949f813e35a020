mode: observe
node: {name: gpu07, check_interval: 1m, ignore: ["GPUs temperature"]}
kernel:
  xids: {13: drain}
gpus: {max_temperature: 83C, max_leftover_mib: 2G, max_power_percent: 105%}
scripts:
  quick: ["/usr/local/bin/check --fast 'two words'"]
breaker.max_share: 10%
controller: {max_comebacks: 5, max_run_time: 30d, partitions: [main, long]}
alerts:
  actions: {GpuHot: cap, GpuOdd: check, GpuDead: drain}
report: {price_per_gpu_hour: 2.50, currency: EUR}
nodes:
  gpu[01-08]:
    gpus: {max_temperature: 90}
  cpu[1-4]:
    node: {gpus: 0}
