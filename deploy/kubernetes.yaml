# Records a job in an image built from deploy/Dockerfile. The report ends the pod's log, and the
# traces outlive the pod in the volume.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: train
          image: train
          command: [gpuwatch, run, --, torchrun, --nproc-per-node, gpu, train.py]
          resources:
            limits:
              nvidia.com/gpu: 4
          volumeMounts:
            - name: trace
              mountPath: /trace
      volumes:
        - name: trace
          persistentVolumeClaim:
            claimName: gpuwatch-traces
