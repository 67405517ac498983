# The least that an install needs: your image, and the Secret that holds your database's URL.
image:
  repository: registry.example.com/arrestor
database:
  secretName: arrestor-database
