project:
  output-dir: _docs

website:
  title: "tokenprune"
  site-url: "/"
  description: "Make a frozen vision transformer several times faster, without labels, and keep the small lesions"
  repo-branch: main
  repo-url: ""

format-links:
  - html
  - format: commonmark
    text: Markdown
