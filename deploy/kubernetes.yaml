# Records a job in an image built from deploy/Dockerfile. The report ends the pod's log, and the
# traces outlive the pod in the volume. A sidecar (Kubernetes 1.29 or later) serves the metrics.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 0
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9841"
    spec:
      restartPolicy: Never
      # The sidecar then sees at once when a process ends.
      shareProcessNamespace: true
      initContainers:
        - name: prune
          image: train
          command: [gpuwatch, prune, /trace, --older-than, 30d]
          volumeMounts:
            - &trace
              name: trace
              mountPath: /trace
              subPath: train
        - name: export
          image: train
          restartPolicy: Always
          command: [gpuwatch, export, /trace, --listen, "0.0.0.0:9841"]
          ports:
            - name: metrics
              containerPort: 9841
          volumeMounts: [*trace]
      containers:
        - name: train
          image: train
          command: [gpuwatch, run, --, torchrun, --nproc-per-node, gpu, train.py]
          resources:
            limits:
              nvidia.com/gpu: 4
          volumeMounts:
            - *trace
            - name: shm
              mountPath: /dev/shm
      volumes:
        - name: trace
          persistentVolumeClaim:
            claimName: gpuwatch-traces
        # NCCL and the loaders' workers need more than a container's 64 MiB.
        - name: shm
          emptyDir:
            medium: Memory
            sizeLimit: 16Gi
