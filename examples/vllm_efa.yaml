# vLLM on two p5en instances, with a pod for each. Build the image from vLLM's, with the EFA
# installer's libfabric and ferry's wheel: see docs/efa.md.
apiVersion: v1
kind: Service
metadata:
  name: moe
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: moe}
  ports:
    - {name: api, port: 8000}
    - {name: metrics, port: 9464}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: moe
spec:
  serviceName: moe
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: moe}
  template:
    metadata:
      labels: {app: moe}
    spec:
      nodeSelector:
        node.kubernetes.io/instance-type: p5en.48xlarge
      containers:
        - name: vllm
          image: vllm-with-ferry
          command: [bash, -c]
          args:
            - |
              ferry-metrics --host "$POD_IP" --port 9464 &
              nth=${HOSTNAME##*-}
              ((nth == 0)) || follower=(--headless --data-parallel-start-rank $((8 * nth)))
              exec ferry-run vllm serve "$MODEL" "${follower[@]}" \
                --enable-expert-parallel --all2all-backend deepep_low_latency \
                --data-parallel-size 16 --data-parallel-size-local 8 \
                --data-parallel-address moe-0.moe
          env:
            - {name: MODEL, value: Qwen/Qwen3-235B-A22B-FP8}
            - {name: FERRY_PROVIDER, value: efa}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          resources:
            # No limit of CPUs: a proxy spins, and one that is throttled holds up every rank.
            requests: {cpu: 96, memory: 512Gi}
            limits:
              nvidia.com/gpu: 8
              vpc.amazonaws.com/efa: 16
              hugepages-2Mi: 5Gi
          securityContext:
            capabilities:
              add: [IPC_LOCK, SYS_NICE]
          startupProbe:
            exec:
              command: [ferry-metrics, --probe, --ranks, "8"]
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 120
          livenessProbe:
            exec:
              command: [ferry-metrics, --probe, --ranks, "8"]
            periodSeconds: 10
            timeoutSeconds: 10
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
