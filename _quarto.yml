project:
  type: website

filters: [signatures.lua]

format:
  html:
    theme: [cosmo, theme.scss]
    css: styles.css
    toc: true
    toc-depth: 2
    html-math-method: mathml
    code-overflow: wrap
    grid:
      body-width: 950px
      sidebar-width: 240px
      margin-width: 170px
      gutter-width: 1rem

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
