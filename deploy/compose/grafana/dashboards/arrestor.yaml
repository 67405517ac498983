apiVersion: 1
providers:
  - name: arrestor
    type: file
    options: { path: /monitoring }
