project:
  type: website

filters: [no_source_links.lua]

format:
  html:
    theme: cosmo
    css: styles.css
    toc: true
    toc-depth: 2
    html-math-method: mathml
    code-overflow: wrap
    grid:
      body-width: 950px

website:
  search: true
  page-navigation: true
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 1

metadata-files: [nbdev.yml, sidebar.yml]
